//! Two runs that download one model at once.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::GENERATE;
use crate::support::assert_mentions;
use crate::support::folder::Folder;
use crate::support::hub::{Hub, Manner};
use crate::support::program::{finish, run};

#[test]
fn a_second_download_says_that_it_waits_for_the_first() {
    let (hub, home, expected) = (Hub::start(Manner::Holding), Folder::empty(), run(GENERATE).ok());
    std::thread::scope(|scope| {
        let first = scope.spawn(|| finish(hub.command(&home, GENERATE), "").ok());
        while hub.weight_downloads() == 0 && !first.is_finished() {
            std::thread::yield_now();
        }
        let mut second = hub.command(&home, GENERATE).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notice = String::new();
        BufReader::new(second.stderr.as_mut().unwrap()).read_line(&mut notice).unwrap();
        hub.behave(Manner::Honest);
        assert_eq!(second.wait_with_output().unwrap().stdout, expected.as_bytes());
        assert_eq!(first.join().unwrap(), expected);
        assert_mentions(notice, &["waiting for another download of acme/tiny"]);
    });
    assert_eq!(hub.weight_downloads(), 1);
}

/// Makes every `flock` of the program fail with `errno`, through a seccomp filter that only its process has.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn fail_flock(command: &mut std::process::Command, errno: i32) {
    use std::os::unix::process::CommandExt;

    let instruction =
        |code: u32, skip_if_false, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut filter = [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_flock as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: `program` and the filter that it points to outlive both calls.
        let is_installed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &program) == 0
        };
        if is_installed { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    };
    // SAFETY: between fork and exec, `install` only makes system calls.
    unsafe { command.pre_exec(install) };
}

#[test]
#[cfg(target_os = "linux")]
fn without_flock_two_runs_download_side_by_side() {
    let (hub, home, expected) = (Hub::start(Manner::Holding), Folder::empty(), run(GENERATE).ok());
    std::thread::scope(|scope| {
        let runs = [libc::ENOSYS, libc::ENOLCK].map(|errno| {
            let mut command = hub.command(&home, GENERATE);
            fail_flock(&mut command, errno);
            scope.spawn(|| finish(command, "").ok())
        });
        while hub.weight_downloads() < 2 && !runs.iter().any(|run| run.is_finished()) {
            std::thread::yield_now();
        }
        hub.behave(Manner::Flaky);
        runs.into_iter().for_each(|run| assert_eq!(run.join().unwrap(), expected));
    });
    let blobs = std::fs::read_dir(home.path().join(super::CACHE).join("blobs")).unwrap();
    assert!(blobs.flatten().all(|blob| !blob.file_name().to_string_lossy().contains('.')));
    assert_eq!(hub.run(&home, &format!("{GENERATE} --offline")).ok(), expected);
}
