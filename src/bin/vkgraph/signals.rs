//! Removes unfinished files when a signal ends the process, and lets a server stop by itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[cfg(unix)]
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
#[cfg(unix)]
use vkgraph::files::AtomicFile;

static SPARES_NEXT: AtomicBool = AtomicBool::new(false);
static STOP: AtomicBool = AtomicBool::new(false);

/// From now on the first signal only sets this flag. A second one ends the process.
pub fn stop_request() -> &'static AtomicBool {
    SPARES_NEXT.store(true, Relaxed);
    #[cfg(not(unix))]
    ctrlc::set_handler(|| {
        if !is_spared() {
            std::process::exit(crate::console::Failure::INTERRUPTED.into());
        }
    })
    .ok();
    &STOP
}

fn is_spared() -> bool {
    STOP.store(true, Relaxed);
    SPARES_NEXT.swap(false, Relaxed)
}

/// Handles Ctrl-C, SIGTERM and SIGHUP. A signal that is ignored, as under `nohup`, stays so.
#[cfg(unix)]
pub fn clean_up_before_exit() {
    let is_fatal = |&signal: &libc::c_int| {
        // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
                && action.sa_sigaction == libc::SIG_DFL
        }
    };
    let fatal = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_fatal);
    // If this fails, the next write to the same folder removes what is left.
    let Ok(mut signals) = signal_hook::iterator::Signals::new(fatal) else { return };
    std::thread::spawn(move || {
        for signal in signals.forever().filter(|_| !is_spared()) {
            AtomicFile::discard_all();
            signal_hook::low_level::emulate_default_handler(signal).ok();
        }
    });
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::time::Duration;
    use std::{env, fs, process, thread};

    use super::*;

    #[test]
    fn a_signal_removes_unfinished_files_and_then_ends_the_process() {
        const FOLDER: &str = "VKGRAPH_TEST_PART_FOLDER";
        if let Some(folder) = env::var_os(FOLDER) {
            clean_up_before_exit();
            let _file = AtomicFile::create(std::path::Path::new(&folder).join("file")).unwrap();
            for signal in [SIGHUP, SIGTERM] {
                signal_hook::low_level::raise(signal).unwrap();
            }
            return thread::sleep(Duration::from_secs(60));
        }
        let folder = tempfile::tempdir().unwrap();
        let mut this_test = process::Command::new("/bin/sh");
        this_test
            .args(["-c", "trap '' HUP && exec \"$0\" \"$@\""])
            .arg(env::current_exe().unwrap());
        this_test.args(["--exact", thread::current().name().unwrap()]).env(FOLDER, folder.path());
        assert_eq!(this_test.output().unwrap().status.signal(), Some(SIGTERM));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
