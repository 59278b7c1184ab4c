//! Tells, without `--as`, when a library's settings would lead a job elsewhere than a test or an audit went.

use crate::diagnose::audit::{list, preferred};
use crate::diagnose::kinds::JOB_PATH_DIFFERS;
use crate::host::snapshot::Snapshot;
use crate::model::run::PathRecord;
use crate::model::{Finding, Side, Subject};
use crate::name::Name;
use crate::path::PortFilter;
use crate::path::selection::{Choice, Mistake, Part, Selection};
use rdmakit_verbs::PortState;

/// A port of this host that was tested or audited, and how.
pub struct Tested {
    device: Name,
    port: u8,
    gid_index: Option<u8>,
    traffic_class: u8,
    service_level: u8,
}

impl Tested {
    pub fn on_path(path: &PathRecord) -> Option<Self> {
        let local = path.local.as_ref()?;
        Some(Self {
            device: local.device.clone()?,
            port: local.port?,
            gid_index: local.gid_index,
            traffic_class: path.traffic_class?,
            service_level: path.service_level?,
        })
    }

    /// The ports that `doctor` audits, each as a test would use it.
    pub fn in_audit(snapshot: &Snapshot, pick: &PortFilter) -> Vec<Self> {
        let devices = snapshot.devices.iter();
        let named =
            devices.filter(|own| pick.device.as_ref().map_or(!own.management, |name| own.name == *name));
        let ports = named.flat_map(|device| device.ports.iter().map(move |port| (device, port)));
        let active = ports.filter(|(_, port)| port.state == Some(PortState::Active));
        let tested = active.map(|(device, port)| Self {
            device: device.name.clone(),
            port: port.number,
            gid_index: pick.gid_index.or(preferred(port).map(|slot| slot.index)),
            traffic_class: snapshot.lossless_class(port).unwrap_or(0),
            service_level: 0,
        });
        tested.filter(|tested| pick.port.is_none_or(|number| number == tested.port)).collect()
    }
}

/// The note, if a setting that is present makes a difference. `command` is the one to run again.
pub fn leads_elsewhere(
    selection: &Selection,
    tested: &[Tested],
    host: &Name,
    command: &str,
) -> Option<Finding> {
    tested.first()?;
    let is_tested = |choice: &Choice| tested.iter().any(|own| choice.offer.is(&own.device, own.port));
    let shared = || tested.iter().filter_map(|own| Some((own, selection.choice(&own.device, own.port)?)));
    // A test of more ports than the job uses has covered the job's. An audit has tested none.
    let takes_others =
        !selection.choices.iter().all(is_tested) || command == "doctor" && shared().count() < tested.len();
    let differs =
        |of: fn(&Tested, &Choice) -> Option<String>| shared().find_map(|(own, choice)| of(own, choice));
    let differences = [
        (
            Part::Ports,
            match selection.choices.is_empty() {
                true => Some("TCP".into()),
                false => takes_others.then(|| list(selection.choices.iter().map(|choice| &choice.offer))),
            },
        ),
        (
            Part::Gid,
            differs(|own, job| {
                (job.offer.is_ethernet && own.gid_index != Some(job.gid_index))
                    .then(|| format!("GID index {}", job.gid_index))
            })
            .or(selection
                .mistakes
                .iter()
                .any(|one| matches!(one, Mistake::NoGid(..)))
                .then(|| "a GID that a port lacks".into())),
        ),
        (
            Part::Pkey,
            differs(|_, job| (job.pkey_index != 0).then(|| format!("P_Key index {}", job.pkey_index))),
        ),
        (
            Part::Class,
            differs(|own, job| {
                (own.traffic_class >> 2 != job.traffic_class >> 2)
                    .then(|| format!("class {}", job.traffic_class))
            }),
        ),
        (
            Part::Level,
            differs(|own, job| {
                (own.service_level != job.service_level)
                    .then(|| format!("service level {}", job.service_level))
            }),
        ),
    ];
    let with_setting = |(part, what): (Part, Option<String>)| {
        let names = Some(list(selection.reasons(part).map(|setting| &setting.name)))
            .filter(|names| !names.is_empty());
        Some(format!("{} ({})", what?, names?))
    };
    let differences: Vec<_> = differences.into_iter().filter_map(with_setting).collect();
    let word = selection.library.family.word();
    (!differences.is_empty()).then(|| {
        let summary = format!(
            "a job with {} on {host} would use {} instead; `{command} --as {word}` follows its settings",
            word.to_uppercase(),
            differences.join(", ")
        );
        JOB_PATH_DIFFERS
            .note(Side::Local, summary)
            .about(Subject { host: Some(host.clone()), ..Subject::default() })
    })
}
