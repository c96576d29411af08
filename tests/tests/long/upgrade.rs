//! A cluster goes from the released image to today's, with VMs of both on it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use husk_tests::*;

use crate::released;

/// What one commit gives a cluster.
struct Release {
    husk: PathBuf,
    /// Its `install.yaml`.
    manifest: String,
}

impl Release {
    fn new(husk: PathBuf, manifest: &str) -> Self {
        let folder = env::var_os("HUSK_PACKAGE_DIR").expect("`tools/dev long upgrade` runs this");
        let manifest = fs::read_to_string(PathBuf::from(folder).join(manifest)).unwrap();
        Self { husk, manifest }
    }

    fn image(&self) -> &str {
        let mut lines = self.manifest.lines().map(str::trim);
        lines.find_map(|line| line.strip_prefix("image: ")).unwrap()
    }

    fn install(&self) {
        // An upgrade by `kubectl apply` is not a server-side one.
        try_kubectl("apply -f -", &self.manifest).unwrap();
        kubectl("-n husk-system rollout status daemonset/husk-node --timeout 10m");
        let images = kubectl("-n husk-system get pods -o jsonpath={..spec.containers[0].image}");
        assert_eq!(images, self.image());
    }

    /// Renders a VM with these flags, and runs it on this release's image.
    fn start(&self, name: &str, flags: &[&str]) {
        let folder = scratch();
        let file = folder.path().join("vm.yaml");
        fs::write(&file, include_str!("upgrade.yaml").replace("NAME", name)).unwrap();
        let mut render = Command::new(&self.husk);
        kubectl_apply(&run(render
            .args(["render", "--image", self.image()])
            .args(flags)
            .arg(file)));
        kubectl(&format!(
            "wait pod/{name} --for condition=Ready --timeout 10m"
        ));
    }
}

/// It changes if the guest has booted again.
fn boot_id(pod: &str) -> String {
    kubectl(&format!(
        "exec {pod} -- husk exec -- cat /proc/sys/kernel/random/boot_id"
    ))
}

#[test]
fn vms_of_both_releases_start_under_both_and_outlast_the_upgrade() {
    let old = Release::new(released("husk"), "released.yaml");
    let new = Release::new(program("husk"), "install.yaml");
    assert_ne!(old.image(), new.image());
    old.install();
    old.start("old-under-old", &[]);
    // The released VMM has only the first machine.
    new.start("new-under-old", &["--machine-version=1"]);
    let running = ["old-under-old", "new-under-old"];
    let before = running.map(boot_id);

    new.install();
    old.start("old-under-new", &[]);
    assert_eq!(running.map(boot_id), before);
    assert!(!before.contains(&boot_id("old-under-new")));
    let restarts = kubectl("get pods -o jsonpath={..containerStatuses[0].restartCount}");
    assert_eq!(restarts, "0 0 0");

    // The slots that the earlier husk-node gave out come back.
    kubectl("delete pods --all --timeout 10m");
    new.start("new-under-new", &[]);
}
