//! Adds to the report what `--as` has chosen: each port's settings, and the definitions behind them.

use super::Report;
use super::host::table::{fact, table};
use super::terminal::BOLD;
use crate::diagnose::selection::Tested;
use crate::model::selection_record::{ChoiceRecord, LibraryRecord, SelectionRecord};
use crate::model::{Finding, Pair};
use crate::path::selection::{Choice, Part, Selection};
use crate::path::{HostView, protocol};

const PARTS: [(Part, &str); 6] = [
    (Part::Ports, "ports"),
    (Part::Gid, "GID"),
    (Part::Pkey, "P_Key"),
    (Part::Class, "class"),
    (Part::Level, "level"),
    (Part::Timeout, "time-out"),
];

impl Report {
    /// Shows one host's selection in full.
    pub fn selection(&mut self, selection: &Selection) {
        self.run.selection = Some(record(selection, None));
        let reason = |(part, label): (Part, &str)| {
            let settings: Vec<_> = selection.reasons(part).map(ToString::to_string).collect();
            fact(label, &if settings.is_empty() { "the default".into() } else { settings.join(", ") })
        };
        let gap = if self.has_shown_anything { "\n" } else { "" };
        self.show(|| {
            [gap.into(), fact("as", &library(selection)), PARTS.map(reason).concat(), ports(selection)]
                .concat()
        });
    }

    pub fn selections(&mut self, views: &Pair<HostView>) {
        if let Some(local) = views.local.selection.as_deref() {
            self.selection_in_brief(local, views.remote.selection.as_deref());
        }
    }

    /// Names the library in one line, since the paths that follow show what it has chosen.
    pub fn selection_in_brief(&mut self, local: &Selection, remote: Option<&Selection>) {
        self.run.selection = Some(record(local, remote));
        self.show(|| format!("{BOLD}as{BOLD:#}      {}\n", library(local)));
    }

    /// Puts `findings` ahead of the test's own, as their causes. A finding of the test that has the same id
    /// takes their fix, since its own is about options that the user did not give.
    pub fn add_about_settings(&mut self, findings: Vec<Finding>) {
        for own in &mut self.findings {
            if let Some(cause) = findings.iter().find(|cause| {
                cause.kind == own.kind && [cause.side, crate::model::Side::Both].contains(&own.side)
            }) {
                own.fix.clone_from(&cause.fix);
            }
        }
        let is_new = |new: &Finding| self.findings.iter().all(|own| own.summary != new.summary);
        let new: Vec<_> = findings.into_iter().filter(is_new).collect();
        self.findings.splice(..0, new);
    }

    /// This host's ports on which the run has tested a path.
    pub fn tested(&self) -> Vec<Tested> {
        let paths = self.run.rails.iter().filter_map(|rail| rail.path.as_ref()).chain(&self.run.path);
        paths.filter_map(Tested::on_path).collect()
    }
}

fn library(Selection { library, .. }: &Selection) -> String {
    match library.version {
        Some(_) => library.to_string(),
        None => format!(
            "{library}, assumed as the newest; `--as {}@VERSION` names another",
            library.family.word()
        ),
    }
}

fn ports(selection: &Selection) -> String {
    let row = |choice: &Choice| {
        let gid = choice
            .gid()
            .map_or("empty".into(), |slot| format!("{} ({})", slot.gid.ip(), protocol(slot.gid_type)));
        let timeout = match choice.timeout {
            0 => "none".into(),
            exponent => {
                format!("{exponent} ({} ms)", crate::units::figure(4.096e-3 * 2f64.powi(exponent.into())))
            }
        };
        let numbers = [
            choice.gid_index.into(),
            choice.pkey_index,
            choice.traffic_class.into(),
            choice.service_level.into(),
        ];
        let [gid_index, pkey_index, class, level] = numbers.map(|number| number.to_string());
        [choice.offer.to_string(), gid_index, gid, pkey_index, class, level, timeout]
    };
    let headings = ["port", "index", "GID", "P_Key index", "class", "level", "time-out"];
    match selection.choices.is_empty() {
        true => "\nIt finds no RDMA port, so it would use TCP.\n".into(),
        false => format!("\n{}", table(headings, selection.choices.iter().map(row))),
    }
}

fn record(selection: &Selection, remote: Option<&Selection>) -> SelectionRecord {
    let choice = |choice: &Choice| ChoiceRecord {
        device: choice.offer.device.clone(),
        port: choice.offer.number,
        gid_index: choice.gid_index,
        gid: choice.gid().map(|slot| slot.gid),
        pkey_index: choice.pkey_index,
        traffic_class: choice.traffic_class,
        service_level: choice.service_level,
        timeout: choice.timeout,
    };
    let choices = |selection: &Selection| selection.choices.iter().map(choice).collect();
    let (library, (major, minor)) = (selection.library, selection.library.version());
    let library = LibraryRecord {
        name: library.family.word().into(),
        version: format!("{major}.{minor}"),
        version_assumed: library.version.is_none(),
        settings: selection.settings.defined.clone(),
    };
    SelectionRecord { library, selection: choices(selection), remote_selection: remote.map(choices) }
}
