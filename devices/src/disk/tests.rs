//! Disks against a plain model, with `qemu-img` as the maker and the judge of qcow2 images.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

const SECTORS: u64 = 6000;
const LEN: usize = (SECTORS * SECTOR) as usize;

struct Folder(tempfile::TempDir);

impl Folder {
    /// It holds `base.raw`, which compresses well but has no two sectors alike.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir_in("/var/tmp").unwrap());
        let sector = |number: u64| (number + 1).to_le_bytes().repeat(64);
        fs::write(
            folder.path("base.raw"),
            (0..SECTORS).map(sector).collect::<Vec<_>>().concat(),
        )
        .unwrap();
        folder
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn try_qemu_img(&self, words: &str) -> Result<(), String> {
        let output = Command::new("qemu-img")
            .current_dir(self.0.path())
            .args(words.split(' '))
            .output();
        let output = output.expect("these tests need qemu-img, from Debian's qemu-utils");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() {
            Ok(())
        } else {
            Err(text)
        }
    }

    fn qemu_img(&self, words: &str) {
        self.try_qemu_img(words)
            .unwrap_or_else(|text| panic!("qemu-img {words}: {text}"));
    }

    fn file(&self, name: &str) -> File {
        File::options()
            .read(true)
            .write(true)
            .open(self.path(name))
            .unwrap()
    }

    fn layer(&self, name: &str) -> Layer {
        let format = if name.ends_with("raw") {
            DiskFormat::Raw
        } else {
            DiskFormat::Qcow2
        };
        let data_file = self.path("data").exists().then(|| self.file("data"));
        Layer {
            name: name.into(),
            file: self.file(name),
            format,
            data_file,
        }
    }

    fn open(&self, chain: &str, direct: bool) -> io::Result<Image> {
        Image::open(
            chain.split(' ').map(|name| self.layer(name)).collect(),
            true,
            direct,
        )
    }
}

fn contents(disk: &dyn Disk) -> Vec<u8> {
    let mut bytes = vec![0xee; disk.size() as usize];
    disk.read(0, &bytes.as_mut_slice().into()).unwrap();
    bytes
}

/// A kind of step, and the sectors that it covers.
fn steps() -> impl Strategy<Value = Vec<(u8, u64, u64)>> {
    proptest::collection::vec((0..8u8, 0..SECTORS, prop_oneof![1..20u64, 100..700u64]), 40)
}

fn follow(disk: &dyn Disk, model: &mut [u8], steps: &[(u8, u64, u64)]) {
    for (fill, &(kind, first, count)) in (1..).zip(steps) {
        let (offset, len) = (first * SECTOR, count.min(SECTORS - first) * SECTOR);
        let expected = &mut model[offset as usize..][..len as usize];
        match kind {
            0 => disk.flush().unwrap(),
            1 | 2 => {
                expected.fill(0);
                disk.write_zeroes(offset, len, kind == 1).unwrap();
            }
            // What a discarded range reads as is open, but it must stay so and spare its neighbours.
            3 => disk
                .discard(offset, len)
                .and_then(|()| disk.read(offset, &expected.into()))
                .unwrap(),
            _ => {
                expected.fill(fill);
                disk.write(offset, &expected.into()).unwrap();
            }
        }
    }
    assert!(contents(disk) == model);
}

/// `recipes` make the images of `chain`.
fn behaves_as_the_model(recipes: &[&str], chain: &str, direct: bool) {
    let config = Config {
        cases: 3,
        rng_seed: RngSeed::Fixed(7),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    let test = |steps: Vec<_>| {
        let (folder, top) = (Folder::new(), chain.split(' ').next().unwrap());
        recipes.iter().for_each(|recipe| folder.qemu_img(recipe));
        folder.qemu_img(&format!("convert -O raw {top} model.raw"));
        let mut model = fs::read(folder.path("model.raw")).unwrap();
        for half in steps.chunks(20) {
            let image = folder.open(chain, direct).unwrap();
            follow(&*image.disk, &mut model, half);
            image.disk.flush().unwrap();
        }
        fs::write(folder.path("model.raw"), model).unwrap();
        folder.qemu_img(&format!("compare {top} model.raw"));
        if top.ends_with("qcow2") {
            folder.qemu_img(&format!("check {top}"));
        }
        Ok(())
    };
    TestRunner::new(config).run(&steps(), test).unwrap();
}

#[test]
fn raw_disks_buffered_and_direct() {
    behaves_as_the_model(&[], "base.raw", false);
    behaves_as_the_model(&[], "base.raw", true);
}

#[test]
fn compressed_images() {
    for options in [
        "compat=0.10",
        "compression_type=zlib",
        "compression_type=zstd",
        "compression_type=zstd,cluster_size=4k",
    ] {
        behaves_as_the_model(
            &[&format!(
                "convert -c -O qcow2 -o {options} base.raw a.qcow2"
            )],
            "a.qcow2",
            false,
        );
    }
}

#[test]
fn every_refcount_width_and_a_refcount_table_that_grows() {
    for options in [
        "refcount_bits=1",
        "refcount_bits=4,cluster_size=4k",
        "refcount_bits=64,cluster_size=512",
        "preallocation=metadata",
        "data_file=data",
    ] {
        behaves_as_the_model(
            &[&format!("create -f qcow2 -o {options} a.qcow2 {LEN}")],
            "a.qcow2",
            false,
        );
    }
}

#[test]
fn overlays_over_smaller_and_compressed_bases() {
    for (version, direct) in [("0.10", false), ("1.1", true)] {
        let overlay =
            format!("create -f qcow2 -o compat={version} -b b.qcow2 -F qcow2 a.qcow2 {LEN}");
        let recipes = [
            "resize -f raw --shrink base.raw 2M",
            "convert -c -O qcow2 base.raw b.qcow2",
            &overlay,
        ];
        behaves_as_the_model(&recipes, "a.qcow2 b.qcow2", direct);
    }
}

#[test]
fn threads_that_write_the_same_clusters_lose_nothing() {
    let folder = Folder::new();
    folder.qemu_img("create -f qcow2 -b base.raw -F raw a.qcow2");
    let disk = folder.open("a.qcow2 base.raw", false).unwrap().disk;
    let write_share = |share: u64| {
        for sector in (share..SECTORS).step_by(5) {
            disk.write(sector * SECTOR, &[share as u8; 512].as_mut_slice().into())
                .unwrap();
            if sector % 499 == 0 {
                disk.flush().unwrap();
            }
        }
    };
    std::thread::scope(|scope| {
        (0..4).for_each(|share| drop(scope.spawn(move || write_share(share))))
    });
    disk.flush().unwrap();
    let mut model = fs::read(folder.path("base.raw")).unwrap();
    model
        .chunks_mut(512)
        .zip((0..5).cycle())
        .filter(|(_, share)| *share < 4)
        .for_each(|(sector, share)| sector.fill(share));
    fs::write(folder.path("model.raw"), model).unwrap();
    folder.qemu_img("check a.qcow2");
    folder.qemu_img("compare a.qcow2 model.raw");
}

#[test]
fn discarding_frees_host_space() {
    let folder = Folder::new();
    folder.qemu_img("convert -O qcow2 base.raw a.qcow2");
    for name in ["base.raw", "a.qcow2"] {
        let disk = folder.open(name, false).unwrap().disk;
        disk.discard(0, LEN as u64 / 2)
            .and_then(|()| disk.write_zeroes(LEN as u64 / 2, LEN as u64 / 2, true))
            .unwrap();
        disk.flush().unwrap();
        let used = folder.file(name).metadata().unwrap().blocks() * 512;
        assert!(used < LEN as u64 / 5, "{name} still takes {used} bytes");
    }
}

#[test]
fn writing_and_discarding_without_a_flush_does_not_grow_the_file_for_ever() {
    let folder = Folder::new();
    folder.qemu_img("create -f qcow2 a.qcow2 1M");
    let disk = folder.open("a.qcow2", false).unwrap().disk;
    for _ in 0..1200 {
        disk.write(0, &[1; 512].as_mut_slice().into()).unwrap();
        disk.discard(0, 64 << 10).unwrap();
    }
    assert!(folder.file("a.qcow2").metadata().unwrap().len() < 40 << 20);
}

#[test]
fn images_that_cannot_be_used_are_refused_by_name() {
    let made = [
        ("-b base.raw -F raw", "names the backing file \"base.raw\""),
        ("-o data_file=elsewhere", "external data file"),
        ("-o extended_l2=on", "extended L2"),
    ];
    let patched: [(u64, &[u8], &str); 8] = [
        (0, b"QED\0", "not a qcow2 image"),
        (7, &[4], "version 4"),
        (23, &[63], "corrupt"),
        (24, &[0x7f], "corrupt"),
        (35, &[2], "encrypted"),
        (63, &[1], "internal snapshots"),
        (78, &[1], "unknown feature 8"),
        (79, &[2], "marked as corrupt"),
    ];
    let folder = Folder::new();
    let refusal = || {
        folder
            .open("a.qcow2", false)
            .err()
            .expect("a refusal")
            .to_string()
    };
    for (options, cause) in made {
        folder.qemu_img(&format!("create -f qcow2 {options} a.qcow2 1M"));
        assert!(refusal().contains(cause), "{}", refusal());
    }
    for (offset, bytes, cause) in patched {
        folder.qemu_img("create -f qcow2 a.qcow2 1M");
        folder.file("a.qcow2").write_all_at(bytes, offset).unwrap();
        assert!(refusal().contains(cause), "{}", refusal());
    }
}

#[test]
fn locks_keep_writers_apart_and_qemu_img_honours_them() {
    let folder = Folder::new();
    let lock = |writable| {
        let mut image = Image::open(vec![folder.layer("base.raw")], writable, false).unwrap();
        image.locks.acquire().map(|()| image)
    };
    let readers = [lock(false).unwrap(), lock(false).unwrap()];
    assert!(lock(true).is_err());
    folder.qemu_img("convert -f raw base.raw copy");
    assert!(
        folder
            .try_qemu_img("resize -f raw base.raw 9M")
            .unwrap_err()
            .contains("lock")
    );
    drop(readers);

    let writer = lock(true).unwrap();
    assert!(lock(true).is_err() && lock(false).is_err());
    drop(writer);
    folder.qemu_img("resize -f raw base.raw 9M");
}
