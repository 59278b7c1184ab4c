//! What `top` shows: the latest interval, a short history, and the page that the user has turned to.

use crate::diagnose::live::{Episode, Interval};
use crate::host::port_users::PortUser;
use ratatui::crossterm::event::KeyCode;
use std::collections::{BTreeMap, VecDeque};

const MOST_HISTORY: usize = 120;
const MOST_ENDED: usize = 100;
const PAGE_LINES: usize = 10;

/// Each port's name and its users, or why they are unknown.
pub type PortUsers = Result<Vec<(String, PortUser)>, &'static str>;

pub enum Update {
    Sample(Interval),
    Users(PortUsers),
    Key(KeyCode),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Page {
    #[default]
    All,
    Ports,
    Processes,
    Findings,
}

#[derive(Default)]
pub(super) struct View {
    pub(super) latest: Option<Interval>,
    /// By port, the Gb/s of the busier direction in each interval, the latest last.
    pub(super) history: BTreeMap<String, VecDeque<Option<f64>>>,
    pub(super) users: Option<PortUsers>,
    /// The latest first.
    pub(super) ended: VecDeque<Episode>,
    pub(super) page: Page,
    /// How many lines of the page's list are scrolled out at the top.
    pub(super) scroll: usize,
}

impl View {
    pub(super) fn apply(&mut self, update: Update) {
        match update {
            Update::Sample(interval) => self.add(interval),
            Update::Users(users) => self.users = Some(users),
            Update::Key(KeyCode::Tab) => {
                let order = [Page::All, Page::Ports, Page::Processes, Page::Findings];
                let next = order.into_iter().skip_while(|&page| page != self.page).nth(1);
                (self.page, self.scroll) = (next.unwrap_or_default(), 0);
            }
            Update::Key(KeyCode::Esc) => (self.page, self.scroll) = (Page::All, 0),
            Update::Key(KeyCode::Down | KeyCode::Char('j')) => self.scroll += 1,
            Update::Key(KeyCode::Up | KeyCode::Char('k')) => self.scroll = self.scroll.saturating_sub(1),
            Update::Key(KeyCode::PageDown) => self.scroll += PAGE_LINES,
            Update::Key(KeyCode::PageUp) => self.scroll = self.scroll.saturating_sub(PAGE_LINES),
            Update::Key(_) => {}
        }
    }

    fn add(&mut self, interval: Interval) {
        let mut earlier = std::mem::take(&mut self.history);
        for port in &interval.ports {
            let name = port.facts.to_string();
            let mut history = earlier.remove(&name).unwrap_or_default();
            history.push_back([port.rx_gbps, port.tx_gbps].into_iter().flatten().reduce(f64::max));
            history.drain(..history.len().saturating_sub(MOST_HISTORY));
            self.history.insert(name, history);
        }
        interval.ended.iter().for_each(|episode| self.ended.push_front(episode.clone()));
        self.ended.truncate(MOST_ENDED);
        self.latest = Some(interval);
    }
}
