//! Builds disks from layers, and has e2fsprogs check and read them.

use std::io::{Read, Seek};
use std::process::Command;

use husk_layers::DiskBuilder;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tar::{EntryType, Header};
use tempfile::NamedTempFile;

/// A tar archive, in which any name is allowed.
#[derive(Default)]
struct Layer(Vec<u8>);

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_device_major(259).unwrap();
    header.set_device_minor(70_000).unwrap();
    header.set_cksum();
    header
}

impl Layer {
    fn raw(mut self, header: &Header, data: &[u8]) -> Self {
        self.0.extend([header.as_bytes(), data].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    fn pax(self, key: &str, value: &[u8]) -> Self {
        let start = format!("{:08} {key}=", key.len() + value.len() + 11);
        let record = [start.as_bytes(), value, b"\n"].concat();
        self.raw(&header(EntryType::XHeader, record.len() as u64), &record)
    }

    fn file(self, path: &str, data: &str) -> Self {
        let header = header(EntryType::Regular, data.len() as u64);
        self.pax("path", path.as_bytes())
            .raw(&header, data.as_bytes())
    }

    fn other(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.pax("path", path.as_bytes())
            .pax("linkpath", target.as_bytes())
            .raw(&header(kind, 0), &[])
    }
}

/// A disk that e2fsck has found no fault in.
struct Disk(NamedTempFile);

impl Disk {
    fn build(layers: impl IntoIterator<Item = Layer>) -> anyhow::Result<Self> {
        Self::from_readers(layers.into_iter().map(|it| std::io::Cursor::new(it.0)))
    }

    fn from_readers(layers: impl IntoIterator<Item = impl Read>) -> anyhow::Result<Self> {
        let disk = Self(NamedTempFile::new()?);
        let mut builder = DiskBuilder::new(disk.0.reopen()?);
        (layers.into_iter()).try_for_each(|layer| builder.add_layer(layer))?;
        disk.0.as_file().set_len(builder.finish()?)?;
        let report = disk.run("e2fsck", &["-fn"]);
        assert!(!report.contains("? no"), "{report}");
        Ok(disk)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = Command::new(format!("/sbin/{program}"));
        let output = command.args(arguments).arg(self.0.path()).output();
        let output = output.expect("this test needs e2fsprogs");
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{text}");
        text.into()
    }

    fn debugfs(&self, request: &str) -> String {
        self.run("debugfs", &["-R", request])
    }

    fn list(&self, folder: &str) -> String {
        let listing = self.debugfs(&format!("ls -p {folder}"));
        let names = listing.lines().filter_map(|line| line.split('/').nth(5));
        let names = names.filter(|name| ![".", "..", "lost+found"].contains(name));
        Vec::from_iter(names).join(" ")
    }

    #[track_caller]
    fn assert_says(&self, request: &str, parts: &[&str]) {
        let answer = Vec::from_iter(self.debugfs(request).split_whitespace()).join(" ");
        for part in parts {
            assert!(answer.contains(part), "no {part:?} in {answer}");
        }
    }
}

#[test]
fn owners_modes_times_links_devices_and_attributes_survive() {
    let mut setuid = header(EntryType::Regular, 2);
    setuid.set_path("bin/su").unwrap();
    setuid.set_mode(0o4711);
    setuid.set_gid(42);
    setuid.set_cksum();
    let acl = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\x07\0\0\0";
    let long_target = "x/".repeat(100);
    let layer = Layer::default()
        .pax("uid", b"3000000000")
        .pax("mtime", b"4102444800.5")
        .pax("SCHILY.xattr.security.capability", b"\x01\n=\0")
        .pax("SCHILY.xattr.user.note", "é".as_bytes())
        .pax("SCHILY.xattr.user.empty", b"")
        .pax("SCHILY.xattr.com.apple.quarantine", b"1")
        .pax("SCHILY.xattr.system.posix_acl_access", acl)
        .raw(&setuid, b"hi")
        .other(EntryType::Link, "same", "./bin/su")
        .other(EntryType::Symlink, "short", "bin/su")
        .other(EntryType::Symlink, "long", &long_target)
        .other(EntryType::Block, "device", "")
        .other(EntryType::Fifo, "fifo", "");
    let disk = Disk::build([layer]).unwrap();
    let owner = format!("User: {} Group: 42", 3_000_000_000u32 as i32);
    disk.assert_says("stat same", &["04711", &owner, "Links: 2", " 2100"]);
    disk.assert_says("ea_list same", &["01 0a 3d 00", "c3 a9", "user.empty (0)"]);
    disk.assert_says(
        "ea_get -x same system.posix_acl_access",
        &["02 00 00 00 01 00 06 00", "02 00 04 00 07 00 00 00"],
    );
    disk.assert_says("stat short", &["\"bin/su\""]);
    disk.assert_says("stat device", &["block special", "259:70000"]);
    disk.assert_says("stat fifo", &["FIFO"]);
    assert_eq!(disk.debugfs("cat long"), long_target);
    assert_eq!(disk.debugfs("cat same"), "hi");
}

#[test]
fn a_time_before_1970_survives_in_both_of_tars_forms() {
    let in_1960 = -300_000_000i128;
    let mut gnu = header(EntryType::Regular, 0);
    gnu.set_path("gnu").unwrap();
    gnu.as_old_mut().mtime = *in_1960.to_be_bytes().last_chunk().unwrap();
    gnu.set_cksum();
    let layer = Layer::default()
        .raw(&gnu, b"")
        .pax("mtime", b"-300000000.5")
        .file("pax", "");
    let disk = Disk::build([layer]).unwrap();
    for name in ["gnu", "pax"] {
        disk.assert_says(&format!("stat {name}"), &[" 1960"]);
    }
}

#[test]
fn whiteouts_hide_only_earlier_layers() {
    let paths = [
        "a/old",
        "a/sub/old",
        "b/gone",
        "b/kept",
        "c/x",
        "d",
        "e/old",
    ];
    let lower = (paths.iter()).fold(Layer::default(), |layer, path| layer.file(path, "1"));
    let upper = Layer::default()
        .file("a/sub/new", "2")
        .file("a/.wh..wh..opq", "")
        .other(EntryType::Directory, "b", "")
        .other(EntryType::Link, "link", "b/gone")
        .file("b/.wh.gone", "")
        .file("b/.wh.absent", "")
        .file("c", "2")
        .other(EntryType::Directory, "d", "")
        .file("e/new", "2")
        .file(".wh.e", "");
    let disk = Disk::build([lower, upper]).unwrap();
    assert_eq!(
        ["/", "a", "a/sub", "b", "d", "e"].map(|folder| disk.list(folder)),
        ["a b c d e link", "sub", "new", "kept", "", "new"]
    );
    assert_eq!(disk.debugfs("cat c") + &disk.debugfs("cat link"), "21");
}

#[test]
fn a_whiteout_in_a_folder_that_its_layer_replaces_hides_nothing_else() {
    let lower = Layer::default()
        .file("a/x", "")
        .file("b/x", "")
        .file("c/x", "");
    let upper = Layer::default()
        .other(EntryType::Symlink, "a", "b")
        .file("a/.wh.x", "")
        .file("c", "")
        .file("c/.wh.x", "");
    assert_eq!(Disk::build([lower, upper]).unwrap().list("b"), "x");
}

#[test]
fn no_layer_closes_the_root_to_other_users() {
    let mut private = header(EntryType::Directory, 0);
    private.set_path("./").unwrap();
    private.set_mode(0o700);
    private.set_uid(1000);
    private.set_cksum();
    let disk = Disk::build([Layer::default().raw(&private, &[])]).unwrap();
    disk.assert_says("stat /", &["0755", "User: 0 "]);
}

#[test]
fn no_name_or_link_leads_out_of_the_disk() {
    let outside = tempfile::tempdir().unwrap();
    let folder = outside.path().to_str().unwrap();
    let layer = Layer::default()
        .file(&format!("../../..{folder}/dots"), "")
        .file(&format!("{folder}/absolute"), "")
        .other(EntryType::Symlink, "in/out", folder)
        .file("in/out/linked", "")
        .other(EntryType::Symlink, "up", &format!("../../..{folder}"))
        .file("up/relative", "");
    let disk = Disk::build([layer]).unwrap();
    assert_eq!(disk.list(folder), "absolute dots linked relative");
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_bad_layer_is_refused_with_the_cause() {
    let new = Layer::default;
    let looped = new().other(EntryType::Symlink, "a", "a");
    let huge = |kind| new().raw(&header(kind, 1 << 40), &[]);
    let attribute = new().pax("SCHILY.xattr.user.a", &[1; 5000]);
    for (layer, cause) in [
        (Layer(vec![b'x'; 1024]), "not a tar archive"),
        (Layer(new().file("a", "").0[..1100].into()), "cut short"),
        (new().pax("size", b"9999").file("a", ""), "all of it"),
        (huge(EntryType::XHeader), "extended headers"),
        (huge(EntryType::Regular), "over 128 GiB"),
        (huge(EntryType::GNUSparse), "sparse"),
        (new().other(EntryType::Link, "a", "/etc/passwd"), "missing"),
        (new().other(EntryType::Link, "a", "/"), "is a folder"),
        (new().other(EntryType::Symlink, "a", ""), "not a path"),
        (looped.file("a/b", ""), "loop"),
        (new().file("a", "").file("a/b", ""), "not a folder"),
        (new().file("..", ""), "root must be"),
        (new().file(&"n".repeat(256), ""), "255 bytes"),
        (attribute.file("a", ""), "4 KiB"),
    ] {
        let error = format!("{:#}", Disk::build([layer]).err().expect(cause));
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn large_files_and_folders_span_extents_and_groups() {
    const SIZE: u64 = 700 << 20;
    let many = (0..9000).fold(Layer::default(), |layer, number| {
        layer.file(&format!("many/file-{number}"), "x")
    });
    let start = (many.pax("path", b"large")).raw(&header(EntryType::Regular, SIZE), &[]);
    let zeroes = std::fs::File::open("/dev/zero").unwrap().take(SIZE - 3);
    let disk = Disk::from_readers([start.0.chain(zeroes).chain(&b"end"[..])]).unwrap();
    assert_eq!(disk.list("many").split(' ').count(), 9000);
    let last = disk.debugfs(&format!("bmap large {}", SIZE / 4096 - 1));
    let (mut file, mut tail) = (disk.0.as_file(), [0; 3]);
    let offset = last.trim().parse::<u64>().unwrap() * 4096 + 4093;
    file.seek(std::io::SeekFrom::Start(offset)).unwrap();
    file.read_exact(&mut tail).unwrap();
    assert_eq!(&tail, b"end");
}

proptest! {
    #![proptest_config(Config {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn whatever_is_accepted_is_a_sound_file_system(
        entries in prop::collection::vec((0..5usize, path(), path()), 1..40),
    ) {
        use EntryType::{Directory, Fifo, Link, Regular, Symlink};
        let disk = Disk(NamedTempFile::new().unwrap());
        let mut builder = DiskBuilder::new(disk.0.reopen().unwrap());
        for (kind, path, target) in entries {
            let layer = match [Regular, Directory, Link, Symlink, Fifo][kind] {
                Regular => Layer::default().file(&path, &target),
                kind => Layer::default().other(kind, &path, &target),
            };
            // An entry that is refused must leave the rest sound too.
            let _ = builder.add_layer(&layer.0[..]);
        }
        disk.0.as_file().set_len(builder.finish().unwrap()).unwrap();
        prop_assert!(!disk.run("e2fsck", &["-fn"]).contains("? no"));
    }
}

fn path() -> impl Strategy<Value = String> {
    let name =
        prop::sample::select(&["a", "b", "c", "a", "b", "..", "", ".wh.a", ".wh..wh..opq"][..]);
    prop::collection::vec(name, 1..4).prop_map(|names| names.join("/"))
}
