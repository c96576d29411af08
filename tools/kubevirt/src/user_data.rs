//! Tells whether cloud-init will act on user data. It ignores what it cannot place, with only a line
//! in the guest's log.

use serde::de::IgnoredAny;
use serde_json::Value;
use serde_saphyr::Error;

/// How the kinds of user data start. `#cloud-config` covers its `-archive` and `-jsonp` too.
const HEADERS: [&str; 7] = [
    "#!",
    "#cloud-boothook",
    "#cloud-config",
    "#include",
    "#part-handler",
    "#upstart-job",
    "## template: jinja",
];
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How far cloud-init looks for the header of a MIME archive.
const MIME_HEADER_LEN: usize = 4096;

/// Why cloud-init will ignore `data`, if it will.
pub fn user_data_problem(data: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(data);
    let text = text.trim_start();
    let start = text[..text.floor_char_boundary(MIME_HEADER_LEN)].to_lowercase();
    if start.lines().next().map(str::trim_end) == Some("#cloud-config") {
        let error = syntax_error(text)?;
        return Some(format!(
            "cloud-init will ignore it, since it is not YAML: {error}"
        ));
    }
    let is_known = text.is_empty()
        || data.starts_with(&GZIP_MAGIC)
        || HEADERS.iter().any(|header| start.starts_with(header))
        || start.contains("mime-version:")
        || is_for_another_program(text);
    (!is_known).then(|| {
        "cloud-init will ignore it, since its first line is neither #cloud-config nor #!".into()
    })
}

/// Only the scanner's errors count. cloud-init's reader is more lenient than ours about the rest,
/// such as a key that is there twice.
fn syntax_error(text: &str) -> Option<Error> {
    let options = serde_saphyr::options! { with_snippet: false };
    let error = serde_saphyr::from_str_with_options::<IgnoredAny>(text, options).err()?;
    matches!(error, Error::ExternalMessage { .. }).then_some(error)
}

/// Ignition and Talos read their configuration from the same seed.
fn is_for_another_program(text: &str) -> bool {
    serde_json::from_str::<Value>(text).is_ok_and(|config| config["ignition"].is_object())
        || text.lines().any(|line| line.trim_end() == "machine:")
}

#[test]
fn only_what_cloud_init_ignores_is_a_problem() {
    for fine in [
        "",
        "\n#Cloud-Config\r\na: 1\na: 2\n",
        "#cloud-config",
        "#!/bin/sh\necho [",
        "## template: jinja\n#cloud-config\na: {{ b }}",
        "Content-Type: multipart/mixed\nMIME-Version: 1.0\n",
        r#"{"ignition": {"version": "3.4.0"}}"#,
    ] {
        assert_eq!(user_data_problem(fine.as_bytes()), None, "{fine}");
    }
    for (ignored, cause) in [
        ("password: example", "first line"),
        ("# cloud-config\na: 1", "first line"),
        ("#cloud-config\na: [1\nb: 2", "not YAML"),
    ] {
        let problem = user_data_problem(ignored.as_bytes()).expect(ignored);
        assert!(problem.contains(cause), "{problem}");
    }
}
