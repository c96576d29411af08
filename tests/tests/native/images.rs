//! `husk images`, and `--image` as far as the disk. skopeo makes and pushes the images.

use std::fs;

use husk_tests::*;

use crate::clones::SUM;

const OCI_IMAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/scripts/oci-image.sh");
const COPY: &str = "skopeo --insecure-policy copy -q";
const REMOTE: &str = "registry.test:5000/team/app:1";

/// Makes `app.tar`, an OCI archive in which `/note` has `text`.
fn make_image(husk: &Husk, text: &str) {
    husk.run(&format!(
        "mkdir -p app; echo {text} >app/note; {OCI_IMAGE} app app:1 app.tar"
    ));
}

/// Pulls the image, and reads `/note` from its disk.
fn pull(husk: &Husk, prefix: &str, image: &str) -> String {
    husk.run(&format!(
        "{prefix} husk images pull --json {image} >pulled; debugfs -R 'cat note' $(jq -r .disk pulled)"
    ))
}

#[test]
fn an_image_is_the_same_in_every_local_form_and_is_kept_once() {
    let husk = Husk::new();
    make_image(&husk, "first");
    husk.run(&format!(
        "{COPY} oci-archive:app.tar docker-archive:docker.tar:app:1; gzip -k docker.tar
         {COPY} --dest-compress-format zstd oci-archive:app.tar oci:layout:one"
    ));
    for image in [
        "oci-archive:app.tar",
        "docker-archive:docker.tar",
        "docker-archive:docker.tar.gz:app:1",
        "oci:layout",
    ] {
        husk.run("husk images prune --all");
        assert_eq!(pull(&husk, "", image), "first", "{image}");
    }
    pull(&husk, "", "oci-archive:app.tar");
    let counts = "husk images --json | jq -c 'map(.names | length) | sort'";
    assert_eq!(husk.run(counts), "[2]");

    make_image(&husk, "second");
    husk.run(&format!("{COPY} oci-archive:app.tar oci:layout:two"));
    husk.assert_exits("husk images pull oci:layout", 1, "one, two");
    // BuildKit says the platform of each.
    husk.run(
        r#"jq '.manifests[].platform = {os: "linux", architecture: "amd64"}' layout/index.json >index
           mv index layout/index.json"#,
    );
    husk.assert_exits("husk images pull oci:layout", 1, "one, two");
    assert_eq!(pull(&husk, "", "oci-archive:app.tar"), "second");
    assert_eq!(husk.run(counts), "[1,1]");
    husk.run("husk images rm oci:layout");
    make_image(&husk, "third");
    pull(&husk, "", "oci-archive:app.tar");
    assert_contains(&husk.run("husk images"), "<none>");
    husk.run("husk images prune");
    assert_eq!(husk.run(counts), "[1]");
    husk.assert_exits(
        "husk run --image oci-archive:app.tar",
        125,
        "no command of its own",
    );
}

#[test]
fn a_registry_is_reached_by_tls_with_dockers_credentials_and_its_blobs_are_checked() {
    let husk = Husk::new();
    make_image(&husk, "remote");
    husk.run(
        r#"echo '127.0.0.1 registry.test' >hosts
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
          -subj /CN=registry -addext subjectAltName=DNS:registry.test -addext basicConstraints=CA:FALSE
        perl -e 'print "user:", crypt("secret", q($2y$04$) . "." x 22)' >passwords"#,
    );
    let in_hosts = r#"mount --bind hosts /etc/hosts; exec env NO_PROXY='*' "$@""#;
    fs::write(husk.path("in-hosts"), in_hosts).unwrap();
    let distrusting = "unshare -m sh -e in-hosts";
    let client = format!("{distrusting} SSL_CERT_FILE=cert.pem");
    let assert_refused = |client: &str, image: &str, cause: &str| {
        husk.assert_exits(
            &format!("{client} husk run --image {image} -- true"),
            125,
            cause,
        );
    };
    Netns::new().enter(|| {
        let registry = Registry::start(
            &husk,
            json!({"htpasswd": {"realm": "test", "path": "passwords"}}),
            json!({"certificate": "cert.pem", "key": "key.pem"}),
        );
        assert_refused(distrusting, REMOTE, "certificate");
        assert_refused(&client, REMOTE, "docker login registry.test:5000");
        husk.run(&format!(
            "{client} skopeo login --authfile docker/config.json -u user -p secret registry.test:5000
             {client} {COPY} --authfile docker/config.json --format v2s2 --digestfile digest \\
               oci-archive:app.tar docker://{REMOTE}"
        ));
        assert_refused(&client, "registry.test:5000/team/app:2", "manifest unknown");
        let by_digest = "registry.test:5000/team/app@$(cat digest)";
        assert_eq!(pull(&husk, &client, by_digest), "remote");

        // Only the time in the layer's gzip header changes, so it still unpacks.
        husk.run(
            "husk images prune --all; cp -a registry whole
             layer=$(find registry -name data -exec sh -c 'gzip -t <$0 2>&-' {} \\; -print)
             printf x | dd of=$layer bs=1 seek=4 conv=notrunc",
        );
        assert_refused(&client, REMOTE, "digest");
        assert_eq!(husk.run("find images -type f"), "");
        husk.run("cp -a whole/. registry/");
        assert_eq!(pull(&husk, &client, REMOTE), "remote");

        // From now on the cache has it.
        drop(registry);
        husk.assert_exits(&format!("husk run --image {REMOTE}"), 125, "no command of its own");
        assert_refused(&client, &format!("{REMOTE} --pull always"), "cannot get the image");
        assert_refused(&client, "other --pull never", "not in the cache");
    });
}

#[test]
fn a_local_registry_needs_no_proxy_and_a_token_service_that_is_down_is_named() {
    let husk = Husk::new();
    Netns::new().enter(|| {
        let auth = json!({"silly": {"realm": "http://127.0.0.1:5001/token", "service": "test"}});
        let _registry = Registry::start(&husk, auth, Value::Null);
        let proxy =
            "env -u NO_PROXY -u no_proxy HTTP_PROXY=127.0.0.1:5002 HTTPS_PROXY=127.0.0.1:5002";
        husk.assert_exits(
            &format!("{proxy} husk images pull localhost:5000/app"),
            1,
            "cannot get a token for localhost:5000",
        );
    });
}

#[test]
fn a_container_disk_is_the_vms_disk_and_stays_as_it_is() {
    let husk = Husk::new();
    husk.run(&format!(
        "seq 300000 | head -c 1M >base.raw; mkdir -p image/disk
         qemu-img convert -O qcow2 base.raw image/disk/any; {OCI_IMAGE} image disk:1 disk.tar"
    ));
    let sum = |flags: &str| {
        let guest = format!("--kernel $GUEST --append 'do={SUM} do=block-write:0:0:8:1'");
        let mut run = husk.spawn(&format!("husk run {guest} --network none {flags}"));
        let sum = run.stdout.line_after("block-sum: ");
        assert_eq!(run.stdout.line_after("block-write: "), "ok");
        sum
    };
    let expected = sum("--disk base.raw");
    for _ in 0..2 {
        assert_eq!(sum("--image oci-archive:disk.tar"), expected);
    }
}
