//! `--network user`, from the host's side.

use std::net::{TcpListener, UdpSocket};
use std::time::Duration;

use husk_tests::*;
use rustix::process::Signal;

const ECHO: &str = "husk run --kernel $GUEST -m 16 --append do=net-echo:1000000";

/// Sends datagrams to `port` until the guest has sent one back.
fn assert_echoes(port: u16) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket
        .set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    let (sent, mut received) = (random_bytes(1, 1000), [0; 2000]);
    let len = wait_for("the guest's echo", || {
        socket.send_to(&sent, ("127.0.0.1", port)).unwrap();
        socket.recv(&mut received).ok()
    });
    assert!(received[..len] == sent);
}

#[test]
fn a_published_port_reaches_the_guest_through_a_reset_and_a_clone_and_goes_with_the_vm() {
    let husk = Husk::with(&["helpers"]);
    Netns::new().enter(|| {
        let _taken = TcpListener::bind("127.0.0.1:8080").unwrap();
        husk.assert_exits(
            &format!("{ECHO} -p 8080:80"),
            125,
            "cannot publish 0.0.0.0:8080",
        );

        let mut run = husk.spawn(&format!("{ECHO} -p 127.0.0.1:7000:7/udp"));
        run.stdout.expect("guest: ready");
        assert_echoes(7000);
        assert_contains(&husk.run("husk status"), "127.0.0.1:7000:7/udp");
        husk.run("husk reboot --force");
        run.stdout.expect("guest: ready");
        assert_echoes(7000);

        husk.run("husk snapshot saved");
        run.signal(Signal::KILL);
        wait_until("passt to end", || UdpSocket::bind("127.0.0.1:7000").is_ok());
        let _clone = husk.spawn("husk run --from-snapshot saved -p 7001:7/udp");
        assert_echoes(7001);
    });
}
