//! The devices that UEFI and a screen bring: the flash, the Q35, fw_cfg's DMA and the display.
#![no_main]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arbitrary::Arbitrary;
use devices::bus::{BusDevice, Buses};
use devices::display::{BochsDisplay, DisplayInputs};
use devices::flash::{Flash, FlashInputs, FlashState};
use devices::legacy::{FileItem, FwCfg, FwCfgDma, FwCfgState};
use devices::pci::{Ecam, HostBridge, PciAddress, PciFunction, PciRoot, Windows};
use devices::q35::{LpcBridge, Q35HostBridge, Smram};
use husk_rig::{TestPlatform, catalog, ram as guest_ram};
use vm_memory::{Bytes, GuestAddress};

const FLASH: std::ops::Range<u64> = 0x1000..0x4000;
const CODE: GuestAddress = GuestAddress(0x3000);

#[derive(Arbitrary, Debug)]
enum Move {
    Access {
        device: u8,
        offset: u32,
        is_write: bool,
        len: u8,
        data: [u8; 8],
    },
    DisplayRegister(u8, u16),
    Dma([u8; 16]),
    Screenshot,
}

libfuzzer_sys::fuzz_target!(|moves: Vec<Move>| {
    let ram = Arc::new(guest_ram(std::slice::from_ref(
        &(0..FLASH.end + BochsDisplay::MEMORY_LEN),
    )));
    let dma = Arc::new(guest_ram(std::slice::from_ref(&(0..0x1000))));
    let (events, buses) = (Arc::new(TestPlatform::default()), Buses::default());
    let (io, memory32, memory64) = (0..0, 0..1 << 32, 0..0);
    let root = Arc::new(PciRoot::new(
        &buses,
        Windows {
            io,
            memory32,
            memory64,
        },
    ));

    let is_smram_visible = Arc::new(AtomicBool::new(true));
    let visible = is_smram_visible.clone();
    let smram = Smram {
        len: 16 << 20,
        set_visible: Box::new(move |to| visible.store(to, Ordering::Relaxed)),
    };
    let bridge = Arc::new(Q35HostBridge::new(Arc::downgrade(&root), Some(smram), None));
    // As OVMF leaves it: hidden, and locked.
    bridge.write_config(0x9d, &[0x18, 0x01]);
    root.add(HostBridge::ADDRESS, bridge).unwrap();

    let inputs = DisplayInputs {
        ram: ram.clone(),
        frame_buffer: FLASH.end,
        move_slot: Box::new(|_| ()),
        bar_address: Some(1 << 30),
        video_bios: vec![0x55; 100],
    };
    let display = Arc::new(BochsDisplay::new(inputs, None));
    root.add(PciAddress::on_root_bus(0, 1), display.clone())
        .unwrap();

    let inputs = FlashInputs {
        ram: ram.clone(),
        addresses: FLASH,
        set_visible: Box::new(|_| ()),
        events: events.clone(),
    };
    let flash = Flash::new(inputs, FlashState::new(CODE.0 - FLASH.start)).unwrap();
    let (file, range) = (Arc::new(catalog::file_with(b"a kernel")), 2..8);
    let files = BTreeMap::from([(0x11, FileItem { file, range })]);
    let fw_cfg = FwCfg::new(
        FwCfgState::new(1, 1, Vec::new()),
        Some(FwCfgDma {
            ram: dma.clone(),
            files,
        }),
    );

    // Each with the number of its addresses.
    let devices: [(&dyn BusDevice, u64); 4] = [
        (&flash, FLASH.end - FLASH.start),
        (&fw_cfg, FwCfg::LEN),
        (&LpcBridge::new(events, Default::default()), 0x80),
        (&Ecam(root), 0x2000),
    ];
    for next in moves {
        match next {
            Move::Access {
                device,
                offset,
                is_write,
                len,
                mut data,
            } => {
                let (offset, data) = (u64::from(offset), &mut data[..=usize::from(len % 8)]);
                match (devices.get(usize::from(device % 5)), is_write) {
                    (Some((device, len)), true) => device.write(offset % len, data),
                    (Some((device, len)), false) => device.read(offset % len, data),
                    (None, true) => buses.memory.write(offset, data),
                    (None, false) => buses.memory.read(offset, data),
                }
            }
            Move::DisplayRegister(index, value) => {
                display.write_bar(2, 0x500 + 2 * u64::from(index % 12), &value.to_le_bytes());
            }
            Move::Dma(request) => {
                dma.write_obj(request, GuestAddress(0)).unwrap();
                fw_cfg.write(8, &[0; 4]);
            }
            Move::Screenshot => assert!(!display.frame().pixels.is_empty()),
        }
    }
    assert!(!is_smram_visible.load(Ordering::Relaxed));
    let mut code = [0; 0x1000];
    ram.read_slice(&mut code, CODE).unwrap();
    assert_eq!(code, [0; 0x1000]);
});
