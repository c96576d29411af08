//! Jobs that are larger than a limit of the host allows.

use husk_tests::*;

use crate::{LINUX, with_root};

/// virtiofsd has a descriptor open for each file that the guest has cached.
#[test]
fn linux_reads_more_files_of_a_share_than_virtiofsd_can_open_only_if_it_drops_its_cache() {
    let husk = with_root();
    husk.run("for n in 1 2 3; do mkdir -p many/$n; (cd many/$n; seq 1000 | xargs touch); done");
    let script = "if ls -lR /many >/dev/null; then exit 1; fi
        for n in 1 2 3; do echo 2 >/proc/sys/vm/drop_caches; sleep 2; ls -l /many/$n | grep -c ^-; done";
    let output = husk.try_run(&format!(
        "prlimit --nofile=2500 setpriv --bounding-set -sys_resource \
         husk {LINUX} -v many:/many -- sh -ec '{script}'"
    ));
    assert_eq!(output.stdout, "1000\n".repeat(3), "{output:?}");
    assert_contains(&output.stderr, "Too many open files");
}
