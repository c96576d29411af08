//! The system calls that are left to the thread which parses the guest's frames.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

const ALLOWED: &[i64] = &[
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_close,
    libc::SYS_clock_gettime,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_getrandom,
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    // The process's signal handlers may run on this thread, and wake their reader by a socket.
    libc::SYS_sendto,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    // Without these, a crash could not end the process, and would spin.
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_tgkill,
    libc::SYS_rt_sigaction,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// Confines the calling thread for good. Any other call fails with EPERM: ending the process would
/// end the VM, and the C library can do without the files that it looks for.
pub fn confine_thread() -> io::Result<()> {
    let program = compile().map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

fn compile() -> Result<BpfProgram, BackendError> {
    let only_if = |argument, test, value| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        Ok(vec![SeccompRule::new(vec![condition])?])
    };
    let not_executable = || only_if(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0);
    let mut rules = BTreeMap::from_iter(ALLOWED.iter().map(|call| (*call, Vec::new())));
    rules.insert(libc::SYS_mmap, not_executable()?);
    rules.insert(libc::SYS_mprotect, not_executable()?);
    // Debug builds check each descriptor that they close.
    let get_flags = only_if(1, SeccompCmpOp::Eq, libc::F_GETFD as u64)?;
    rules.insert(libc::SYS_fcntl, get_flags);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[test]
fn a_confined_thread_can_use_its_descriptors_and_get_no_others() {
    use std::io::Write;

    let (reader, mut writer) = io::pipe().unwrap();
    let confined = std::thread::spawn(move || {
        confine_thread().unwrap();
        writer.write_all(b"still open").unwrap();
        let socket = std::os::unix::net::UnixDatagram::unbound();
        [std::fs::File::open("/").err(), socket.err()].map(|error| error?.raw_os_error())
    });
    assert_eq!(confined.join().unwrap(), [Some(libc::EPERM); 2]);
    assert_eq!(io::read_to_string(reader).unwrap(), "still open");
}
