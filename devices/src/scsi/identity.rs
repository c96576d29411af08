//! What a unit says about itself, from SPC-3: its names, its limits and its modes.

use super::block::{MAX_RANGE_BLOCKS, MAX_TRANSFER_BLOCKS};
use super::cdrom::Tray;
use super::command::{Cdb, Outcome, Sense, opcode, with_length};

const DIRECT_ACCESS: u8 = 0;
const MULTIMEDIA: u8 = 5;

// Pages of vital product data.
const SUPPORTED_PAGES: u8 = 0x00;
const SERIAL_NUMBER: u8 = 0x80;
const IDENTIFICATION: u8 = 0x83;
const BLOCK_LIMITS: u8 = 0xb0;
const PROVISIONING: u8 = 0xb2;

// Mode pages.
const ERROR_RECOVERY: u8 = 0x01;
const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const CAPABILITIES: u8 = 0x2a;
const ALL_PAGES: u8 = 0x3f;

/// What a logical unit is. None of it changes while the VM runs.
pub struct Identity {
    pub is_cdrom: bool,
    pub serial: String,
    pub read_only: bool,
    pub has_cache: bool,
}

impl Identity {
    pub(super) fn inquiry(&self, cdb: Cdb) -> Outcome {
        const VITAL_PRODUCT_DATA: u8 = 0x01;
        let page = cdb.0[2];
        let kind = match self.is_cdrom {
            true => MULTIMEDIA,
            false => DIRECT_ACCESS,
        };
        let rest = match cdb.has_flag(1, VITAL_PRODUCT_DATA) {
            true => [vec![page], with_length(2, &self.vital_product_data(page)?)].concat(),
            false if page == 0 => self.standard_data(),
            false => return Err(Sense::INVALID_FIELD),
        };
        cdb.answer([vec![kind], rest].concat())
    }

    fn standard_data(&self) -> Vec<u8> {
        const REMOVABLE: u8 = 0x80;
        const SPC_3: u8 = 5;
        const RESPONSE_FORMAT: u8 = 2;
        const QUEUES_COMMANDS: u8 = 0x02;
        let (removable, product) = match self.is_cdrom {
            true => (REMOVABLE, "CD-ROM"),
            false => (0, "HARDDISK"),
        };
        // Guests make device names of these, so they must never change.
        let names = format!("{:8}{product:16}{:4}", "HUSK", "1");
        let rest = [&[0, 0, QUEUES_COMMANDS], names.as_bytes()].concat();
        [
            vec![removable, SPC_3, RESPONSE_FORMAT],
            with_length(1, &rest),
        ]
        .concat()
    }

    fn vital_product_data(&self, page: u8) -> Result<Vec<u8>, Sense> {
        const ASCII: u8 = 2;
        const VENDOR_SPECIFIC: u8 = 0;
        const HAS_UNMAP: u8 = 0x80;
        const THIN: u8 = 2;
        let mut pages = vec![SUPPORTED_PAGES, SERIAL_NUMBER, IDENTIFICATION];
        if !self.is_cdrom {
            pages.extend([BLOCK_LIMITS, PROVISIONING]);
        }
        let serial = self.serial.as_bytes();
        Ok(match page {
            _ if !pages.contains(&page) => return Err(Sense::INVALID_FIELD),
            SERIAL_NUMBER => serial.into(),
            // udev names the link in /dev/disk/by-id after this.
            IDENTIFICATION => [vec![ASCII, VENDOR_SPECIFIC, 0], with_length(1, serial)].concat(),
            BLOCK_LIMITS => block_limits(self.read_only),
            PROVISIONING if self.read_only => vec![0; 4],
            PROVISIONING => vec![0, HAS_UNMAP, THIN, 0],
            _ => pages,
        })
    }

    /// No mode can be changed, and there are never block descriptors, which are optional.
    pub(super) fn mode_sense(&self, cdb: Cdb, tray: Tray) -> Outcome {
        const CHANGEABLE_VALUES: u8 = 1;
        const SAVED_VALUES: u8 = 3;
        const ALL_SUBPAGES: u8 = 0xff;
        const WRITE_PROTECTED: u8 = 0x80;
        const HAS_FORCE_UNIT_ACCESS: u8 = 0x10;
        let (values, wanted) = (cdb.0[2] >> 6, cdb.0[2] & ALL_PAGES);
        if values == SAVED_VALUES {
            return Err(Sense::SAVING_NOT_SUPPORTED);
        }
        let mut pages = Vec::new();
        for (code, mut body) in self.mode_pages(tray) {
            if values == CHANGEABLE_VALUES {
                body.fill(0);
            }
            if wanted == code || wanted == ALL_PAGES {
                pages.push(code);
                pages.extend(with_length(1, &body));
            }
        }
        if pages.is_empty() || !matches!(cdb.0[3], 0 | ALL_SUBPAGES) {
            return Err(Sense::INVALID_FIELD);
        }
        let flags = match self {
            Self { is_cdrom: true, .. } => 0,
            Self {
                read_only: true, ..
            } => WRITE_PROTECTED,
            Self {
                has_cache: true, ..
            } => HAS_FORCE_UNIT_ACCESS,
            _ => 0,
        };
        cdb.answer(match cdb.opcode() {
            opcode::MODE_SENSE_6 => with_length(1, &[vec![0, flags, 0], pages].concat()),
            _ => with_length(2, &[vec![0, flags, 0, 0, 0, 0], pages].concat()),
        })
    }

    fn mode_pages(&self, tray: Tray) -> Vec<(u8, Vec<u8>)> {
        const WRITE_CACHE_ENABLED: u8 = 0x04;
        const MAY_REORDER: u8 = 0x10;
        let error_recovery = (ERROR_RECOVERY, vec![0; 10]);
        if self.is_cdrom {
            return vec![error_recovery, (CAPABILITIES, tray.capabilities())];
        }
        let (mut caching, mut control) = (vec![0; 18], vec![0; 10]);
        if self.has_cache && !self.read_only {
            caching[0] = WRITE_CACHE_ENABLED;
        }
        control[1] = MAY_REORDER;
        vec![error_recovery, (CACHING, caching), (CONTROL, control)]
    }
}

fn block_limits(read_only: bool) -> Vec<u8> {
    const WRITE_SAME_NEEDS_A_LENGTH: u8 = 0x01;
    let mut page = vec![0; 60];
    page[0] = WRITE_SAME_NEEDS_A_LENGTH;
    let mut limit =
        |offset: usize, most: u32| page[offset..][..4].copy_from_slice(&most.to_be_bytes());
    limit(4, MAX_TRANSFER_BLOCKS);
    if !read_only {
        // The blocks, the ranges and the granularity of a discard; then the blocks of a zeroing.
        limit(16, MAX_RANGE_BLOCKS);
        limit(20, 1);
        limit(24, 8);
        limit(36, MAX_RANGE_BLOCKS);
    }
    page
}
