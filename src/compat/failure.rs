//! Why a perftest or `ibv_rc_pingpong` command stopped, and the diagnosis of this host that follows.

use super::print_note;
use crate::diagnose::{self, audit};
use crate::host::inventory::SOFT;
use crate::host::snapshot::Snapshot;
use crate::host::{clock, tree::Node};
use crate::model::{Fault, Finding, Host, Severity};
use crate::path::{Path, PortFilter};
use crate::report;
use std::process::ExitCode;

#[derive(Debug)]
pub(super) enum Failure {
    /// The help or the version has been printed, which the original programs count as a failure.
    Shown,
    Usage(String),
    /// The command line asks for something that only the original program has.
    Refused(String),
    /// A figure is below the limit that the command line set.
    BelowLimit(String),
    /// The peer is missing, silent, gone, or was given other options.
    Peer(String),
    NoPort(Box<Finding>),
    Fault(Fault),
    Interrupted,
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<rdmakit_verbs::Error> for Failure {
    fn from(error: rdmakit_verbs::Error) -> Self {
        Self::Fault(error.into())
    }
}

/// Fails with `text` as bad usage unless the rule `holds`.
pub(super) fn require(holds: bool, text: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Failure::Usage(text.into())) }
}

/// What a command had chosen when it failed, which decides the diagnosis and the exit status.
#[derive(Default)]
pub(super) struct FailureContext {
    pub(super) command: &'static str,
    pub(super) pick: PortFilter,
    /// The path, with this end in both places, since the peer's is not known.
    pub(super) path: Option<Path>,
    /// The original program's exit status for a failure from here on, if that is not 1.
    pub(super) status: Option<u8>,
    /// The flag that the peer needs if it is a stock perftest that places data out of order.
    pub(super) reorder_flag: Option<&'static str>,
}

impl Failure {
    pub(super) fn report(self, context: &FailureContext) -> ExitCode {
        let mut status = 1;
        match self {
            Self::Shown => {}
            Self::Interrupted => status = 130,
            Self::Usage(text) | Self::BelowLimit(text) => print_note(&text),
            Self::Refused(text) => {
                let original = super::original::on_path(context.command).map(|path| {
                    format!("; the original {} is installed as {}", context.command, path.display())
                });
                print_note(&(text + &original.unwrap_or_default()));
            }
            Self::Peer(text) => {
                print_note(&text);
                context.mention_reordering();
                context.audit(None);
            }
            Self::NoPort(finding) => {
                report::print_finding_as_error(&finding);
                context.audit(Some(&finding));
            }
            Self::Fault(fault) => {
                status = context.status.unwrap_or(1);
                let finding =
                    context.path.as_ref().map(|path| diagnose::run::fault(path, Host::Local, &fault));
                finding
                    .as_ref()
                    .map_or_else(|| print_note(&fault.to_string()), report::print_finding_as_error);
                if let Some(hint) = hint(&fault) {
                    print_note(hint);
                }
                if matches!(fault, Fault::Completion { .. } | Fault::Stalled { .. }) {
                    context.mention_reordering();
                }
                context.audit(finding.as_ref());
            }
        }
        ExitCode::from(status)
    }
}

fn hint(fault: &Fault) -> Option<&'static str> {
    use rdmakit_verbs::Status;
    match fault {
        Fault::Completion {
            status: Status::REMOTE_ACCESS | Status::REMOTE_INVALID_REQUEST | Status::LOCAL_LENGTH,
            ..
        } => Some("the two sides were probably given different sizes (-s, -a), MTUs or commands"),
        _ if fault.is_silence() => Some(
            "if both sides have the same options, `rdmakit check HOST --ssh --copy` looks for the cause on \
             both hosts and between them",
        ),
        _ => None,
    }
}

impl FailureContext {
    /// Warns if this host's clock is slow to read. perftest counts cycles, so its latencies would be lower.
    pub(super) fn mention_slow_clock(&self) {
        let source = clock::source(&Node::this_machine());
        let finding = self.path.as_ref().and_then(|path| diagnose::clock::caveat(&path.ends.local, source));
        finding.iter().for_each(report::print_finding_as_error);
    }

    fn mention_reordering(&self) {
        if let Some(flag) = self.reorder_flag {
            print_note(&format!(
                "on a ConnectX-8 or later, stock perftest places data out of order and expects the same of \
                 this side; if that is the peer, give {flag} to both sides"
            ));
        }
    }

    /// Prints what is wrong with this host, apart from the finding that has been `printed` already.
    fn audit(&self, printed: Option<&Finding>) {
        if self.pick.device.as_ref().is_some_and(|device| device.as_str() == SOFT) {
            return;
        }
        let findings = match (self.path.as_ref().map(|path| &path.ends.local.port), printed) {
            (Some(port), _) => {
                audit::audit(&Snapshot::take(), Host::Local, Some((&port.device, port.number)))
            }
            (None, Some(_)) => audit::audit_pick(&Snapshot::take(), &self.pick),
            (None, None) => Vec::new(),
        };
        let is_new = |finding: &&Finding| {
            finding.severity > Severity::Note && printed.is_none_or(|printed| printed.kind != finding.kind)
        };
        findings.iter().filter(is_new).for_each(report::print_finding_as_error);
    }
}
