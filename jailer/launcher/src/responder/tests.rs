//! The corners that the end-to-end tests' real clients do not reach.

use std::net::Ipv6Addr;

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::IpRoute;

const GUEST: [u8; 6] = [2, 0, 0, 0, 0, 1];

fn interface() -> GuestInterface {
    let route = |destination: &str, gateway: Option<&str>| IpRoute {
        destination: destination.parse().unwrap(),
        gateway: gateway.map(|gateway| gateway.parse().unwrap()),
    };
    GuestInterface {
        mtu: 1450,
        addresses: vec![
            "10.1.2.3/32".parse().unwrap(),
            "fd00::3/64".parse().unwrap(),
        ],
        routes: vec![
            route("169.254.1.1/32", None),
            route("0.0.0.0/0", Some("169.254.1.1")),
        ],
        ..GuestInterface::default()
    }
}

fn dhcp4_request(options: &[u8]) -> Vec<u8> {
    [&[1, 1, 6][..], &[0; 233], &[99, 130, 83, 99], options].concat()
}

/// The reply's size as an IP packet, and its options put together as RFC 3396 says.
fn dhcp4_reply(dns: &Dns, options: &[u8]) -> (usize, HashMap<u8, Vec<u8>>) {
    let frame = dhcp4::answer(&interface(), dns, GUEST, &dhcp4_request(options)).unwrap();
    let message = &frame[42..];
    let mut found = HashMap::<u8, Vec<u8>>::new();
    for mut area in [&message[240..], &message[108..236], &message[44..108]] {
        while let [code @ 1..=254, len, rest @ ..] = area {
            found
                .entry(*code)
                .or_default()
                .extend(&rest[..usize::from(*len)]);
            area = &rest[usize::from(*len)..];
        }
    }
    (frame.len() - 14, found)
}

#[test]
fn the_route_to_the_gateway_comes_before_the_default_route() {
    let (_, options) = dhcp4_reply(&Dns::default(), &[53, 1, 1]);
    assert_eq!(
        options[&121],
        [32, 169, 254, 1, 1, 0, 0, 0, 0, 0, 169, 254, 1, 1]
    );
    assert_eq!(options[&1], [255; 4]);
}

#[test]
fn a_request_for_another_address_is_refused() {
    assert_eq!(
        dhcp4_reply(&Dns::default(), &[53, 1, 3, 50, 4, 10, 9, 9, 9]).1[&53],
        [6]
    );
    assert_eq!(
        dhcp4_reply(&Dns::default(), &[53, 1, 3, 50, 4, 10, 1, 2, 3]).1[&53],
        [5]
    );
}

#[test]
fn a_small_client_gets_as_much_of_a_long_search_list_as_fits() {
    let search: Vec<_> = (0..32).map(|n| format!("{n:040}.example")).collect();
    let dns = Dns {
        search: search.clone(),
        ..Dns::default()
    };
    let (size, options) = dhcp4_reply(&dns, &[53, 1, 1, 57, 2, 2, 64]);
    assert!(size <= 576);
    assert_eq!(options[&52], [3]);
    assert_eq!(options[&119], names::compressed(&search[..10]));
}

#[test]
fn names_are_compressed_as_in_rfc_3397() {
    let names = ["eng.apple.com".into(), "marketing.apple.com".into()];
    assert_eq!(
        names::compressed(&names),
        b"\x03eng\x05apple\x03com\0\x09marketing\xc0\x04"
    );
}

#[test]
fn an_ipv6_address_from_another_pod_is_not_confirmed() {
    let confirm = |address: &str| {
        let address = address.parse::<Ipv6Addr>().unwrap().octets();
        let request = [
            &[4, 0, 0, 1, 0, 3, 0, 40][..],
            &[0; 12],
            &[0, 5, 0, 24],
            &address,
            &[0; 8],
        ]
        .concat();
        let reply = dhcp6::answer(&interface(), &Dns::default(), &request).unwrap();
        dhcp6::options(&reply[4..])
            .find(|(code, _)| *code == 13)
            .unwrap()
            .1
            .to_vec()
    };
    assert_eq!(confirm("fd00::3"), [0, 0]);
    assert_eq!(confirm("fd00::9"), [0, 4]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_request_gets_at_most_a_frame_that_fits(kind in 0u8..13, noise in prop::collection::vec(prop_oneof![0u8..8, any::<u8>()], 0..400)) {
        let dns = Dns { search: (0..40).map(|n| format!("{n:060}.example")).collect(), ..Dns::default() };
        let v4 = dhcp4::answer(&interface(), &dns, GUEST, &dhcp4_request(&[&[53, 1, kind], &noise[..]].concat()));
        prop_assert!(v4.is_none_or(|frame| frame.len() <= 14 + 1450));
        let v6 = dhcp6::answer(&interface(), &dns, &[&[kind], &noise[..]].concat());
        prop_assert!(v6.is_none_or(|message| message.len() <= 1280 - 48));
        prop_assert!(Responder::answer(&interface(), &dns, &noise).is_empty());
    }
}
