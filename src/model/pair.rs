//! The two hosts of a test, and a value for each.

use serde::Serialize;

/// Which of the two hosts, as the client sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Host {
    Local,
    Remote,
}

impl Host {
    pub fn other(self) -> Self {
        if self == Self::Local { Self::Remote } else { Self::Local }
    }
}

/// One of something for each host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pair<T> {
    pub local: T,
    pub remote: T,
}

impl<T> Pair<T> {
    pub fn each(&self) -> [(Host, &T); 2] {
        [(Host::Local, &self.local), (Host::Remote, &self.remote)]
    }

    pub fn any(&self, holds: impl Fn(&T) -> bool) -> bool {
        holds(&self.local) || holds(&self.remote)
    }

    pub fn map<'a, U>(&'a self, mut change: impl FnMut(&'a T) -> U) -> Pair<U> {
        Pair { local: change(&self.local), remote: change(&self.remote) }
    }
}

impl<T> std::ops::IndexMut<Host> for Pair<T> {
    fn index_mut(&mut self, host: Host) -> &mut T {
        match host {
            Host::Local => &mut self.local,
            Host::Remote => &mut self.remote,
        }
    }
}

impl<T> std::ops::Index<Host> for Pair<T> {
    type Output = T;

    fn index(&self, host: Host) -> &T {
        match host {
            Host::Local => &self.local,
            Host::Remote => &self.remote,
        }
    }
}
