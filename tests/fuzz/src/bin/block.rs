//! virtio-blk's requests, on a raw disk.
#![no_main]

use std::os::unix::fs::FileExt;

use arbitrary::Arbitrary;
use husk_rig::{Part, Rig, Step, Wiring, catalog};

static CONTENTS: [u8; 64 << 10] = [1; _];

#[derive(Arbitrary, Debug)]
enum Move {
    Any(Step),
    Transfer { kind: u8, sector: u8, sectors: u8 },
    Range { kind: u8, range: [u32; 4] },
}

libfuzzer_sys::fuzz_target!(|input: (Wiring, [bool; 4], Vec<Move>)| {
    let (wiring, [read_only, writeback, without_ring, two_queues], moves) = input;
    let config = spec::Drive {
        is_read_only: Some(read_only),
        cache_type: match writeback {
            true => spec::CacheType::Writeback,
            false => spec::CacheType::Unsafe,
        },
        io_engine: without_ring.then_some(spec::IoEngine::Sync),
        num_queues: two_queues.then_some(2),
        ..Default::default()
    };
    let file = catalog::file_with(&CONTENTS);
    let mut rig = Rig::new(wiring, catalog::block(file.try_clone().unwrap(), config));
    for next in moves {
        let (kind, sector, data) = match next {
            Move::Any(step) => {
                rig.apply(&step);
                continue;
            }
            Move::Transfer {
                kind,
                sector,
                sectors,
            } => (kind, sector, vec![2; usize::from(sectors) * 512]),
            Move::Range { kind, range } => (kind, 0, range.map(u32::to_le_bytes).concat()),
        };
        let header = [kind % 16, sector].map(|field| u64::from(field).to_le_bytes());
        let data = match kind % 8 {
            0 => Part::Writable(data.len()),
            _ => Part::Readable(&data),
        };
        let header = Part::Readable(header.as_flattened());
        rig.offer(0, &[header, data, Part::Writable(1)]);
    }
    rig.apply(&Step::Collect);
    drop(rig);

    assert_eq!(file.metadata().unwrap().len(), CONTENTS.len() as u64);
    let mut after = vec![0; CONTENTS.len()];
    file.read_exact_at(&mut after, 0).unwrap();
    assert!(!read_only || after == CONTENTS);
});
