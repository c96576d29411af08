//! The examples of the README and the guides that boot Linux.

use husk_tests::*;

#[test]
fn the_readme_works() {
    follow_page(&Husk::installed(&["registry"]), "README.md", "");
}

#[test]
fn the_guide_to_ci_jobs_works() {
    follow_page(&Husk::installed(&["registry"]), "docs/guides/ci.md", "");
}

#[test]
fn the_guide_to_day_two_works() {
    follow_page(&Husk::installed(&[]), "docs/guides/day-two.md", "");
}

#[test]
fn the_guide_for_users_of_firecracker_works() {
    follow_page(
        &Husk::with(&["busybox", "small-kernel"]),
        "docs/guides/from-firecracker.md",
        "ln -s $FIXTURES/small-kernel/vmlinux; cp $FIXTURES/busybox/root.ext4 rootfs.ext4",
    );
}
