//! Follows a bare-metal guest that runs `churn`, and so checks its memory and its disks itself.

use husk_tests::*;

/// The command line of such a guest, for the flags of that many disks to follow.
pub fn run_churn(disks: usize) -> String {
    format!("husk run --kernel $GUEST -m 32 --append do=churn:{disks}:4")
}

/// The rounds that the guest has finished in this process. It fails if the guest has panicked.
#[track_caller]
pub fn rounds(run: &Process) -> Vec<u64> {
    let text = run.stdout.text();
    assert!(
        !text.contains("panicked"),
        "{}",
        &text[text.find("panicked").unwrap()..]
    );
    // A migration can cut a line in two.
    let lines = text.split_inclusive('\n');
    lines
        .filter_map(|line| {
            line.strip_prefix("churn: ")?
                .strip_suffix('\n')?
                .parse()
                .ok()
        })
        .collect()
}

/// Waits until the guest has done `count` more rounds.
#[track_caller]
pub fn await_rounds(run: &Process, count: usize) {
    let before = rounds(run).len();
    wait_until("the guest's rounds", || rounds(run).len() >= before + count);
}

/// Waits until the guest has checked every block and page that it had.
#[track_caller]
pub fn await_full_check(run: &Process) {
    await_rounds(run, 257);
}
