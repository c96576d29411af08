//! `husk run --image`: jobs, servers and clones, as with `docker run`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::{fs, thread};

use husk_tests::*;

const IMAGE: &str = "localhost:5000/debian:12";
/// Runs `husk` as a plain user who has a /dev/kvm of their own, from files laid out as the
/// tarball's are, on a host whose resolver is on its loopback.
const AS_USER: &str = r#"
    mount --bind $(dirname $(command -v husk)) usr/bin; mount --bind $FIXTURES/helpers usr/libexec/husk
    mount --bind $FIXTURES/small-kernel usr/share/husk; mount --bind resolv.conf /etc/resolv.conf
    mount -t tmpfs none dev; mknod -m 666 dev/kvm c 10 232; mount --bind dev/kvm /dev/kvm
    exec setpriv --reuid 4242 --regid 4242 --clear-groups env PATH=/usr/bin usr/bin/husk "$@""#;
const USER_HUSK: &str = "unshare -m sh -e as-user";

/// Starts a container with an overlay for its root, namespaces of its own, and a memory limit.
const CONTAINER: &str = r#"
    mkdir -p /c/lower/bin /c/upper /c/work /c/rootfs; cd /c; cp /bin/busybox lower/bin/sh
    mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay rootfs
    crun spec; sed -i -e "/terminal/s/true/false/" \
      -e "s/\"resources\": {/& \"memory\": {\"limit\": 33554432},/" config.json
    echo "echo \$\$ \$(hostname) \$(cat /sys/fs/cgroup/memory.max)" | crun run box
    ip link add bridge0 type bridge; ip link add type veth; ip link set veth0 master bridge0"#;

/// Answers every query for an IPv4 address with 192.0.2.1, which is this host.
fn serve_dns(socket: UdpSocket) {
    const A_IN: [u8; 4] = [0, 1, 0, 1];
    let mut buffer = [0; 512];
    while let Ok((len, client)) = socket.recv_from(&mut buffer) {
        let mut reply = buffer[..len].to_vec();
        reply[2..4].copy_from_slice(&[0x81, 0x80]);
        if reply.ends_with(&A_IN) {
            reply[7] = 1;
            reply.extend([&[0xc0, 12][..], &A_IN, &[0, 0, 0, 60, 0, 4, 192, 0, 2, 1]].concat());
        }
        socket.send_to(&reply, client).unwrap();
    }
}

/// Sends each client `data`, in the background.
fn greet(address: &str, data: impl Into<Vec<u8>>) {
    let (listener, data) = (TcpListener::bind(address).unwrap(), data.into());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.write_all(&data);
        }
    });
}

/// The body of `/srv/page` from the web server on `port`, once there is one.
fn page(port: u16) -> Vec<u8> {
    wait_for("the guest's web server", || {
        let (mut server, mut reply) = (TcpStream::connect(("127.0.0.1", port)).ok()?, Vec::new());
        server.set_read_timeout(Some(wait_timeout())).unwrap();
        server.write_all(b"GET /srv/page HTTP/1.0\r\n\r\n").ok()?;
        server.read_to_end(&mut reply).ok()?;
        let end_of_head = reply.windows(4).position(|it| it == b"\r\n\r\n")?;
        Some(reply.split_off(end_of_head + 4))
    })
}

#[test]
fn a_plain_user_builds_serves_and_clones_an_image_from_a_registry() {
    let husk = Husk::with(&["helpers", "registry", "small-kernel"]);
    fs::write(husk.path("as-user"), AS_USER).unwrap();
    husk.run(
        "mkdir -p usr/bin usr/libexec/husk usr/share/husk dev run images saves site job1 job2 job3 job4 job5
         cp -r $FIXTURES/registry/bzip2/ src; echo nameserver 127.0.0.53 >resolv.conf
         for n in 1 2 3 4 5; do echo $n >job$n/input; done
         chown -R 4242:4242 run scratch images saves src site job?",
    );
    Netns::new().enter(|| {
        shell("ip address add 192.0.2.1/32 dev lo");
        let resolver = UdpSocket::bind("127.0.0.53:53").unwrap();
        thread::spawn(|| serve_dns(resolver));
        greet("192.0.2.1:7", "outside\n");
        greet("127.0.0.1:7", "loopback\n");
        let registry = Registry::start(&husk, Value::Null, Value::Null);
        husk.run(&format!(
            "skopeo --insecure-policy copy -q --dest-tls-verify=false oci-archive:$FIXTURES/registry/debian.tar docker://{IMAGE}"
        ));
        build(&husk);
        drop(registry);
        serve(&husk);
        clone_five_times(&husk);
    });
}

fn build(husk: &Husk) {
    let line =
        format!("{USER_HUSK} run --image {IMAGE} -v $PWD/src:/src -w /src -p 8080:80 -- make test");
    let mut run = husk.spawn(&line);
    run.stderr.expect("layer 1 of 1");
    // Each step gets a wait of its own, since all of them together take minutes when emulated.
    for step in ["blocksort.c", "bzip2.c", "./bzip2 -3", "cmp sample3.tst"] {
        run.stdout.expect(step);
    }
    assert_eq!(run.exit_code(), 0);
    husk.run("cmp src/sample2.rb2 src/sample2.bz2");
    assert_eq!(husk.run("stat -c %u:%g src/bzip2"), "4242:4242");
    husk.assert_nothing_is_left();
}

/// Leaves the snapshot `saves/warm`.
fn serve(husk: &Husk) {
    let guest = |script: &str| husk.run(&format!("husk exec web -- sh -ec '{script}'"));
    let contents = random_bytes(1, 1 << 20);
    fs::write(husk.path("site/page"), &contents).unwrap();
    let server = "trap \"echo bye; exit 7\" TERM; httpd -h /; echo up; sleep 9999 & wait";
    let flags =
        "--detach --name web -m 192 -p 8080:80 -v site:/srv:ro -e ALSO=flag --grace-period 5m";
    assert_eq!(
        husk.run(&format!(
            "{USER_HUSK} run --image {IMAGE} {flags} -- sh -c '{server}'"
        )),
        "web"
    );
    assert!(page(8080) == contents);
    husk.assert_exits(
        "husk detach --name web disk0",
        1,
        "is a root device or a fixed drive",
    );

    assert_eq!(
        guest("echo $FROM, $ALSO, $(hostname)"),
        "the image, flag, web"
    );
    assert_contains(&guest("touch /srv/new 2>&1 || true"), "Read-only");
    let free_gib = guest("df -m / | awk \"END { print int(\\$4 / 1024) }\"");
    assert!(free_gib.parse::<u32>().unwrap() > 50, "{free_gib}");
    greet("192.0.2.1:9", contents);
    // With -e, nc keeps its sending side open. passt may reset a connection that is half closed.
    guest("nc host.test 9 -e cmp - /srv/page");
    assert_eq!(guest("nc -w 3 10.0.2.2 7 2>/dev/null || true"), "");
    assert_eq!(guest(CONTAINER), "1 crun 33554432");

    guest("echo warm >/note");
    husk.run(&format!("{USER_HUSK} snapshot web saves/warm"));
    husk.assert_exits("husk stop web --grace-period 5m", 0, "web has shut down");
    husk.assert_exits("husk wait web", 7, "");
    assert_eq!(husk.run("husk logs web"), "up\nbye");
}

fn clone_five_times(husk: &Husk) {
    fs::write(husk.path("job2/page"), "the second").unwrap();
    let jobs = [
        ("", "nc host.test 7", "outside"),
        ("-p 8082:80 -v job2:/srv", "cat /srv/input", "2"),
        (
            "--network none",
            "ls /sys/class/net | grep -c ^eth || true",
            "0",
        ),
        ("--network user,host-loopback", "nc 10.0.2.2 7", "loopback"),
        ("--disk size=1M", "cat /sys/block/vdb/size", "2048"),
    ];
    let start = |(number, (flags, check, _)): (u8, &(&str, &str, &str))| {
        // Each waits for a line, so that all five are running at once.
        let job =
            format!("{{ cat /note input; echo $FROM; {check}; }} >output; echo done; read line");
        husk.spawn(&format!(
            "{USER_HUSK} run --from-snapshot saves/warm -v job{number}:/job -w /job {flags} -- sh -ec '{job}'"
        ))
    };
    let mut clones = Vec::from_iter((1..).zip(&jobs).map(start));
    for clone in &mut clones {
        clone.stdout.expect("done");
    }
    // The server that was running in the snapshot answers on this clone's port, from its folder.
    assert_eq!(page(8082), b"the second");
    for ((number, (.., expected)), clone) in (1..).zip(jobs).zip(&mut clones) {
        clone.send("\n");
        assert_eq!(clone.exit_code(), 0);
        let output = husk.run(&format!("cat job{number}/output"));
        assert_eq!(output, format!("warm\n{number}\nthe image\n{expected}"));
    }
}

/// This is what `cargo install` gives: no kernel beside the programs, and helpers on the `PATH`.
#[test]
fn the_hosts_kernel_loads_its_modules_for_an_image_that_runs_by_its_own_settings() {
    let husk = Husk::with(&["helpers", "busybox", "stock-kernel"]);
    let script = "echo $0 $1 $(id -u) $PWD $FROM; nc 192.0.2.1 7 </dev/null; cat";
    let settings = json!({
        "Entrypoint": ["sh", "-c", script, "entry"], "Cmd": ["command"],
        "User": "33", "WorkingDir": "/made/here", "Env": ["PATH=/bin", "FROM=image"],
    });
    fs::write(husk.path("settings"), settings.to_string()).unwrap();
    husk.run(&format!(
        "mkdir -p root/bin; cp -a $FIXTURES/busybox/root/bin/. root/bin/
         UNCOMPRESSED=1 {}/../tools/scripts/oci-image.sh root app:1 app.tar \"$(cat settings)\"",
        env!("CARGO_MANIFEST_DIR")
    ));
    // Whatever kernel this host has, it is made to look like the stock one.
    let on_host = r#"mount -t tmpfs none /boot; cp $FIXTURES/stock-kernel/vmlinux /boot/vmlinuz-$(uname -r)
        mount --bind $FIXTURES/stock-kernel/lib/modules /lib/modules; exec husk run "$@""#;
    fs::write(husk.path("on-host"), on_host).unwrap();
    let netns = Netns::new();
    netns.add_tap("tap0", "192.0.2.1/24");
    netns.enter(|| {
        greet("192.0.2.1:7", "over the tap\n");
        let mut run = husk.spawn(
            "unshare -m sh -e on-host --image oci-archive:app.tar --append cryptomgr.notests -m 256 \
             --network tap=tap0,address=192.0.2.2/24,gateway=192.0.2.1 --dns 192.0.2.53",
        );
        run.stdout.expect("entry command 33 /made/here image\nover the tap\n");
        // cat keeps the command running for as long as its input is open.
        let script = "mount -t overlay none /made 2>/dev/null; cat /sys/module/overlay/initstate; head -1 /etc/resolv.conf";
        let output = husk.run(&format!("husk exec app -u 0 -- sh -c '{script}'"));
        assert_eq!(output, "live\nnameserver 192.0.2.53");
        run.stdin = None;
        assert_eq!(run.exit_code(), 0);
    });
}
