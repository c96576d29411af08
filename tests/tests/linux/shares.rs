//! Shared folders, for a user who has no privilege.

use husk_tests::*;

use crate::run::with_root;

const SOURCES: &str = r#"
    mkdir src other root/tools root/mnt; echo other >other/name
    printf '#include <stdio.h>\nint main(void) { printf("built %%d\\n", 6 * 7); }\n' >src/hello.c
    printf 'hello: hello.c\n\ttcc -o $@ hello.c\n' >src/Makefile
    mkdir src/out; chown -R 4242:4242 src"#;

/// Runs its arguments as a plain user, who has a /dev/kvm of their own, and a way to what lies in
/// root's folders. With `$CHROOT` it is in a changed root, where Linux forbids user namespaces.
const AS_USER: &str = r#"
    mount --bind $(dirname $(command -v husk)) programs; mount --bind $FIXTURES/helpers virtiofsd
    mount --bind $FIXTURES/stock-kernel kernel; mount --bind $FIXTURES/guest-tools/root tools
    mount -t tmpfs none dev; mknod -m 666 dev/kvm c 10 232; mount --bind dev/kvm /dev/kvm
    export PATH=$PWD/programs:$PWD/virtiofsd:/usr/bin:/usr/sbin
    set -- setpriv --reuid 4242 --regid 4242 --clear-groups "$@"
    [ -z "$CHROOT" ] || { mount --rbind / jail; exec chroot jail env -C $PWD "$@"; }
    exec "$@""#;

#[test]
fn a_guest_builds_a_program_in_a_shared_folder_through_a_clone_and_a_reboot() {
    let husk = with_root();
    husk.link_fixtures(&["helpers", "guest-tools"]);
    std::fs::write(husk.path("as-user"), AS_USER).unwrap();
    husk.run(SOURCES);
    husk.run(
        "mkdir programs virtiofsd kernel tools dev jail run saves; chown 4242 run scratch saves",
    );
    let as_user = "unshare -m sh -e as-user";
    let guest = |script: &str| crate::attach::guest(&husk, script);
    // How each server is confined, by its arguments.
    let sandboxes =
        || husk.run("pgrep -af \"[s]hared-dir $(pwd -P)/\" | grep -o 'sandbox=[a-z]*' | sort -u");

    let mut run = husk.spawn(&format!(
        "{as_user} husk run --kernel kernel/vmlinux --modules kernel/modules --rootfs root \
         --append quiet -m 256 --share tools,readonly --share src"
    ));
    crate::attach::wait_for_agent(&husk);
    assert_eq!(sandboxes(), "sandbox=namespace");
    let mount = "mount -t virtiofs tools /tools; mount -t virtiofs src /tools/src";
    let build = "chroot /tools make -s -C /src; mv /tools/src/hello /tools/src/out/
        chroot /tools /src/out/hello; stat -c %u /tools/src/out/hello";
    assert_eq!(guest(&format!("{mount}; {build}")), "built 42\n0");
    assert_eq!(
        husk.run("stat -c %u:%g src/out/hello; src/out/hello"),
        "4242:4242\nbuilt 42"
    );
    assert_contains(&guest("touch /tools/new 2>&1 || true"), "Read-only");

    // The clone's new servers must know the mounts, and a file that is still open.
    guest(
        "mkfifo /fifo; setsid sh -c \"echo before; cat /fifo\" >/tools/src/log 2>&1 </dev/null &
           until [ -s /tools/src/log ]; do sleep 0.1; done",
    );
    husk.run(&format!("{as_user} husk snapshot --stop saves/one"));
    run.wait();
    let mut clone = husk.spawn(&format!(
        "env CHROOT=1 {as_user} husk run --from-snapshot saves/one"
    ));
    crate::attach::wait_for_agent(&husk);
    assert_eq!(sandboxes(), "sandbox=none");
    husk.run("sed -i 's/6 \\* 7/7 * 7/' src/hello.c");
    guest("echo after >/fifo");
    wait_until("the write to the open file", || {
        husk.run("cat src/log") == "before\nafter"
    });
    wait_until("the host's change", || {
        guest("cat /tools/src/hello.c").contains("7 * 7")
    });
    assert_eq!(guest(build), "built 49\n0");

    husk.run("husk attach --share other");
    guest("until mount -t virtiofs other /mnt 2>/dev/null; do sleep 0.2; done");
    husk.run("husk reboot");
    clone.stderr.expect("is rebooting");
    crate::attach::wait_for_agent(&husk);
    let read = "mount -t virtiofs other /mnt; cat /mnt/name; umount /mnt; cat /tools/src/log";
    assert_eq!(guest(&format!("{mount}; {read}")), "other\nbefore\nafter");
    husk.run("husk detach --timeout 5m share2");
    assert!(
        !clone.stderr.text().contains("virtiofsd"),
        "{}",
        clone.stderr.text()
    );
}
