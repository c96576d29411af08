//! `husk run` unpacks a bzImage once, and the VMM then does the decompressor's work.

use std::collections::BTreeSet;

use husk_tests::*;

use crate::run::with_root;

#[test]
fn a_cached_kernel_is_still_at_a_random_address_and_outlives_its_cache() {
    let husk = with_root();
    let stock = "husk run --kernel $FIXTURES/stock-kernel/vmlinuz --rootfs root";
    let addresses = |flags: &str| {
        let script = "grep -m1 ' _text$' /proc/kallsyms; grep 'Kernel code' /proc/iomem";
        let output = husk.run(&format!("{stock} {flags} -- sh -c \"{script}\""));
        <[String; 2]>::try_from(Vec::from_iter(output.lines().map(|it| it.trim().into()))).unwrap()
    };
    let linked = addresses("--append nokaslr");
    assert_eq!(linked[0], "ffffffff81000000 T _text");
    assert!(linked[1].starts_with("01000000-"), "{linked:?}");
    let cached = husk.run("ls -i $XDG_CACHE_HOME/husk/kernels/v1");
    assert_contains(&cached, ".bzImage\n");
    assert_contains(&cached, ".ko\n");

    // Each address is one of some hundreds, so any boot may hit the linked one.
    let mut seen = linked.map(|address| BTreeSet::from([address]));
    for boots in 0.. {
        if seen.iter().all(|it| it.len() > 1) {
            break;
        }
        assert!(boots < 5, "{seen:?}");
        seen.iter_mut()
            .zip(addresses(""))
            .for_each(|(all, one)| _ = all.insert(one));
    }
    assert_eq!(husk.run("ls -i $XDG_CACHE_HOME/husk/kernels/v1"), cached);

    // A snapshot refers to the user's kernel, which a clone boots when it is reset.
    husk.run(&format!(
        "{stock} --detach --name original; husk snapshot --stop --name original saved; rm -r $XDG_CACHE_HOME/husk
         husk run --detach --name clone --from-snapshot saved"
    ));
    let boot_id = "husk exec clone -- cat /proc/sys/kernel/random/boot_id";
    let before = husk.run(boot_id);
    husk.run("husk reboot --name clone");
    wait_until("the clone's second boot", || {
        let outcome = husk.try_run(boot_id);
        outcome.code == 0 && outcome.stdout.trim_end() != before
    });
    husk.run("husk stop --force clone");
}

#[test]
fn a_kernel_that_is_replaced_is_unpacked_again_and_no_cache_is_needed() {
    let husk = with_root();
    let release = "husk run --kernel kernel --rootfs root -- uname -r";
    let small = husk.run(&format!(
        "cp $FIXTURES/small-kernel/bzImage kernel; {release}"
    ));
    let stock = husk.run(&format!(
        "cp $FIXTURES/stock-kernel/vmlinuz kernel; ln -s $FIXTURES/stock-kernel/lib .; {release}"
    ));
    assert_eq!(stock, husk.run("ls lib/modules"));
    assert_ne!(stock, small);
    let uncached =
        format!("cp $FIXTURES/small-kernel/bzImage kernel; XDG_CACHE_HOME=/dev/null {release}");
    assert_eq!(husk.run(&uncached), small);

    // Under sudo, the folder may be the user's.
    let foreign = "mkdir -p home/husk/kernels/v1; chown 4242 home/husk/kernels/v1";
    let in_foreign = format!("{foreign}; XDG_CACHE_HOME=$PWD/home {release}; find home -type f");
    assert_eq!(husk.run(&in_foreign), small);
}
