//! `tools/dev test` itself: a suite that cannot run must fail, and not be left out.

use husk_tests::*;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/scripts/test.sh");

#[test]
fn a_suite_that_is_missing_or_cannot_list_its_tests_fails_the_run() {
    let husk = Husk::new();
    husk.run(
        "mkdir -p dev-test/logs; printf '#!/bin/sh\\nkill -SEGV $$' >crashes; chmod +x crashes",
    );
    let cases = [
        ("other", "list_tests linux", "the suite linux was not built"),
        ("other", "run_quick_tests", "the suite native was not built"),
        ("linux", "list_tests linux", "cannot list its tests"),
        ("native", "run_quick_tests", "cannot list its tests"),
    ];
    for (built, stage, complaint) in cases {
        let binaries = format!("{built}\t./crashes\t/tests/Cargo.toml\n");
        std::fs::write(husk.path("dev-test/binaries"), binaries).unwrap();
        let line = format!("CARGO_TARGET_DIR=. bash -c 'source \"$SCRIPT\"; {stage}'");
        husk.assert_exits(&format!("SCRIPT='{SCRIPT}' {line}"), 1, complaint);
    }
}
