//! The one guide whose examples take too long for CI.

use husk_tests::*;

#[test]
fn linux_follows_the_guide_to_cloud_images() {
    follow_page(
        &Husk::installed(&["cloud-image"]),
        "docs/guides/cloud-image.md",
        "ln -s $FIXTURES/cloud-image/disk.qcow2 debian.qcow2",
    );
}
