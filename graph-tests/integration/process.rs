//! Processes with limited resources, and what a piece of work costs.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

/// A command that runs `program` after some shell commands.
fn after(setup: &str, program: &std::path::Path) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("ulimit -c 0 && {setup} && exec \"$0\" \"$@\"")]).arg(program);
    command
}

/// Runs the calling test's `body` in a process of its own, which on Linux has 4 GiB of memory.
pub fn capped(body: impl FnOnce()) {
    const INSIDE: &str = "VKGRAPH_TEST_IS_CAPPED";
    if env::var_os(INSIDE).is_some() || !cfg!(target_os = "linux") {
        return body();
    }
    let name = thread::current().name().unwrap().to_owned();
    let mut command = after("ulimit -d 4194304", &env::current_exe().unwrap());
    let output = command.args(["--exact", "--nocapture", &name]).env(INSIDE, "1").output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{}", output.status);
}

/// Within [`capped`], the processor time that `work` takes, so that a busy machine does not count.
/// Only Linux tells it; elsewhere it is the time on the clock.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let used = || {
        let status = std::fs::read_to_string("/proc/self/stat").ok()?;
        let user_and_system = status.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        Some(Duration::from_millis(10) * user_and_system.flat_map(str::parse::<u32>).sum::<u32>())
    };
    let (start, before) = (std::time::Instant::now(), used());
    let result = work();
    (result, used().zip(before).map_or_else(|| start.elapsed(), |(after, before)| after - before))
}

/// What happens when a file reaches a few KiB.
#[cfg(all(unix, feature = "cli"))]
#[derive(Clone, Copy)]
pub enum Cut {
    /// The write fails.
    FullDisk,
    /// A signal ends the process on the spot.
    Kill,
}

/// Runs `vkgraph`, and checks that it was stopped in that way.
#[cfg(all(unix, feature = "cli"))]
pub fn cut_short(cut: Cut, configure: impl FnOnce(&mut Command)) {
    let (setup, code) = match cut {
        Cut::FullDisk => ("ulimit -f 8 && trap '' XFSZ", Some(1)),
        Cut::Kill => ("ulimit -f 8", None),
    };
    let mut command = after(setup, env!("CARGO_BIN_EXE_vkgraph").as_ref());
    configure(&mut command);
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), code, "{message}");
    assert!(code.is_none() || message.contains("too large"), "{message}");
}
