//! Tests of `top` in a terminal that tmux provides, on a recorded tree.

use crate::tree::*;
use crate::watch::{TIMEOUT, two_ports};
use std::io::Write;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

#[track_caller]
fn eventually<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match look() {
            Ok(found) => return found,
            Err(seen) => assert!(Instant::now() < deadline, "waited in vain:\n{seen}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn wait(child: &mut Child) -> ExitStatus {
    eventually(|| child.try_wait().unwrap().ok_or("it still runs".into()))
}

/// A tmux server of the test's own, with one window of 80 by 24 that runs `top` and then reports on it.
struct Terminal<'a>(&'a Tree);

impl<'a> Terminal<'a> {
    fn open(tree: &'a Tree) -> Option<Self> {
        if Command::new("tmux").arg("-V").output().is_err() {
            assert!(std::env::var_os("RDMAKIT_NO_SKIP").is_none(), "tmux is missing");
            return writeln!(std::io::stderr(), "SKIPPED: tmux is missing").map(|()| None).unwrap();
        }
        let script = format!(
            "ulimit -c 0; before=$(stty -g); sh -c 'echo $$ >pid; exec \"$0\" top --interval 50ms --sysroot \
             .' '{PROGRAM}'
             echo \"status $?\"; [ \"$(stty -g)\" = \"$before\" ] && echo restored; exec sleep 600"
        );
        let terminal = Self(tree);
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", &script]);
        terminal.shows("ports active");
        Some(terminal)
    }

    fn tmux(&self, words: &[&str]) -> String {
        let mut command = Command::new("tmux");
        let output = command
            .current_dir(self.0.path(""))
            .args(["-u", "-f", "/dev/null", "-S", "tmux"])
            .args(words)
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout).into()
    }

    #[track_caller]
    fn shows(&self, text: &str) -> String {
        eventually(|| {
            let screen = self.tmux(&["capture-pane", "-p"]);
            if screen.contains(text) { Ok(screen) } else { Err(format!("for {text}, in\n{screen}")) }
        })
    }

    fn pid(&self) -> String {
        std::fs::read_to_string(self.0.path("pid")).unwrap().trim().into()
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn sixteen_ports_and_a_finding_fit_and_every_size_works() {
    let tree = Tree::infiniband(16);
    let Some(terminal) = Terminal::open(&tree) else { return };
    tree.set(PORT, &[("state", "1: DOWN")]);
    let screen = terminal.shows("error   port-down mlx5_0/1 is down");
    assert!(
        ["mlx5_15/1", "15 of 16 ports", "CNP/s", "job or pod"].iter().all(|text| screen.contains(text)),
        "{screen}"
    );
    for (width, height, text) in
        [("1", "1", "n"), ("12", "2", "node1"), ("30", "12", "arrows scroll"), ("200", "60", "CNP/s")]
    {
        terminal.tmux(&["resize-window", "-x", width, "-y", height]);
        terminal.shows(text);
    }
    terminal.tmux(&["send-keys", "Down", "Tab", "Tab", "Tab"]);
    terminal.shows("fix: check the cable");
    tree.set(PORT, &[("state", "4: ACTIVE")]);
    terminal.shows("ended   port-down at ");
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    for (how, status) in [("q", 0), ("C-c", 0), ("-TERM", 0), ("-HUP", 0), ("-INT", 0), ("-QUIT", 131)] {
        let tree = two_ports();
        let Some(terminal) = Terminal::open(&tree) else { return };
        if how.starts_with('-') {
            Command::new("kill").args([how, &terminal.pid()]).status().unwrap();
        } else {
            terminal.tmux(&["send-keys", how]);
        }
        assert!(terminal.shows("restored").contains(&format!("status {status}\n")), "{how}");
        assert_eq!(terminal.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n", "{how}");
    }
}

#[test]
fn it_ends_with_its_terminal() {
    let tree = two_ports();
    let Some(stat) = Terminal::open(&tree).map(|terminal| format!("/proc/{}/stat", terminal.pid())) else {
        return;
    };
    eventually(|| {
        std::fs::read_to_string(&stat).ok().filter(|stat| !stat.contains(") Z ")).map_or(Ok(()), Err)
    });
}

#[test]
fn without_a_terminal_it_points_to_watch_or_prints_one_document() {
    let tree = two_ports();
    let output = tree.command("top").output().unwrap();
    assert!(output.status.code() == Some(2) && output.stdout.is_empty());
    assert!(String::from_utf8_lossy(&output.stderr).contains("`rdmakit watch`"));
    assert_eq!(tree.run("top --interval 10ms").finds(&[]).report["ports"][0]["tx_gbps"], 0.0);
}
