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
        // Whatever the caches answer is right, also just after a change.
        let around = offset.saturating_sub(SECTOR) as usize..(offset + len) as usize;
        if let Some(bytes) = cached(disk, around.clone()) {
            assert!(bytes == model[around]);
        }
    }
    assert!(contents(disk) == model);
}

fn cached(disk: &dyn Disk, range: std::ops::Range<usize>) -> Option<Vec<u8>> {
    let mut bytes = vec![0xee; range.len()];
    let is_cached = disk.read_cached(range.start as u64, &bytes.as_mut_slice().into());
    is_cached.then_some(bytes)
}

#[test]
fn a_cached_read_goes_through_a_chain_but_decompresses_nothing() {
    // On a tmpfs nothing leaves the page cache.
    let folder = Folder(tempfile::tempdir_in("/dev/shm").unwrap());
    let expected = Vec::from_iter((0..2 << 16).map(|index| (index / 512) as u8));
    fs::write(folder.path("base.raw"), &expected).unwrap();
    folder.qemu_img("convert -O qcow2 base.raw plain.qcow2");
    folder.qemu_img("create -f qcow2 -b plain.qcow2 -F qcow2 top.qcow2");
    let disk = folder.open("top.qcow2 plain.qcow2", false).unwrap().disk;
    assert!(cached(&*disk, 0..expected.len()).unwrap() == expected);

    folder.qemu_img("convert -c -O qcow2 base.raw packed.qcow2");
    let disk = folder.open("packed.qcow2", false).unwrap().disk;
    assert_eq!(cached(&*disk, 0..512), None);
    // Both clusters stay, as two interleaved readers need.
    assert!(contents(&*disk) == expected);
    assert!(cached(&*disk, 0..expected.len()).unwrap() == expected);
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
fn a_raw_data_file_stays_one() {
    let folder = Folder::new();
    folder.qemu_img("convert -O qcow2 -o data_file=data,data_file_raw=on base.raw a.qcow2");
    folder.qemu_img("bitmap --add a.qcow2 changes");
    let mut model = fs::read(folder.path("base.raw")).unwrap();
    let disk = folder.open("a.qcow2", false).unwrap().disk;
    follow(
        &*disk,
        &mut model,
        &[
            (4, 5, 9),
            (1, 100, 600),
            (2, 900, 600),
            (3, 2000, 600),
            (4, 5990, 10),
            (0, 0, 0),
        ],
    );
    // `qemu-img` makes the file a whole number of clusters long.
    assert!(fs::read(folder.path("data")).unwrap().starts_with(&model));
    folder.qemu_img("compare a.qcow2 data");
    // The bit for bitmaps is gone, since the writes were not recorded in them.
    let header = ::qcow2::Header::read(&folder.file("a.qcow2")).unwrap();
    assert_eq!(header.autoclear_features, ::qcow2::autoclear::DATA_FILE_RAW);
}

#[test]
fn the_refcount_table_grows_past_what_one_refcount_block_covers() {
    let folder = Folder(tempfile::tempdir_in("/dev/shm").unwrap());
    folder.qemu_img("create -f qcow2 -o cluster_size=512,refcount_bits=64 a.qcow2 130M");
    let disk = folder.open("a.qcow2", false).unwrap().disk;
    for mib in 0..130 {
        let mut bytes = vec![mib + 1; 1 << 20];
        disk.write(u64::from(mib) << 20, &bytes.as_mut_slice().into())
            .unwrap();
    }
    disk.flush().unwrap();
    folder.qemu_img("check a.qcow2");
    let mut last = [0; 512];
    disk.read((130 << 20) - 512, &last.as_mut_slice().into())
        .unwrap();
    assert_eq!(last, [130; 512]);
}

#[test]
fn a_disk_grows_while_it_is_written_and_the_new_part_reads_zero() {
    let convert = |options| format!("convert -O qcow2 -o {options} base.raw a.qcow2");
    let overlay =
        |options| format!("create -f qcow2 -o {options} -b base.raw -F raw a.qcow2 1000k");
    for (recipe, chain, size) in [
        (convert("compat=1.1"), "base.raw", 1 << 30),
        (convert("compat=1.1"), "a.qcow2", 2 << 30),
        (convert("cluster_size=4k"), "a.qcow2", 4 << 30),
        (
            convert("cluster_size=512,refcount_bits=64"),
            "a.qcow2",
            8 << 30,
        ),
        (
            convert("data_file=data,data_file_raw=on"),
            "a.qcow2",
            1 << 30,
        ),
        (overlay("compat=0.10"), "a.qcow2 base.raw", 1 << 30),
        (overlay("compat=1.1"), "a.qcow2 base.raw", 1 << 30),
        ("create -f qcow2 a.qcow2 0".into(), "a.qcow2", 1 << 30),
    ] {
        let (folder, top) = (Folder::new(), chain.split(' ').next().unwrap());
        folder.qemu_img(&recipe);
        folder.qemu_img(&format!("convert -O raw {top} model.raw"));
        let model = folder.file("model.raw");
        let disk = folder.open(chain, false).unwrap().disk;
        let write = |offset| {
            disk.write(offset, &[7; 512].as_mut_slice().into()).unwrap();
            model.write_all_at(&[7; 512], offset).unwrap();
        };
        let old_size = disk.size();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..old_size).step_by(20 << 10).for_each(write));
            assert_eq!(disk.grow(Some(size)).unwrap(), size);
        });
        write(size - 512);
        disk.flush().unwrap();
        assert_eq!(folder.open(chain, false).unwrap().disk.size(), size);
        folder.qemu_img(&format!("compare {top} model.raw"));
        folder.qemu_img("check a.qcow2");
    }
}

#[test]
fn a_disk_is_measured_again_and_never_shrinks() {
    let folder = Folder::new();
    folder.qemu_img("convert -O qcow2 base.raw a.qcow2");
    let read_only = |name| {
        Image::open(vec![folder.layer(name)], false, false)
            .unwrap()
            .disk
    };
    for name in ["base.raw", "a.qcow2"] {
        let disk = folder.open(name, false).unwrap().disk;
        let error = |disk: &dyn Disk, size| disk.grow(Some(size)).unwrap_err().to_string();
        assert!(error(&*disk, 512).contains("would lose data"));
        assert!(error(&*disk, (4 << 20) + 1).contains("not a multiple"));
        assert!(error(&*read_only(name), 4 << 20).contains("read-only"));
        assert_eq!(disk.grow(Some(LEN as u64)).unwrap(), LEN as u64);
    }
    let disk = read_only("base.raw");
    folder.file("base.raw").set_len(8 << 20).unwrap();
    assert_eq!(disk.grow(None).unwrap(), 8 << 20);
    folder.file("base.raw").set_len(4 << 20).unwrap();
    assert!(disk.grow(None).unwrap_err().to_string().contains("shrunk"));
    assert_eq!(disk.size(), 8 << 20);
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
