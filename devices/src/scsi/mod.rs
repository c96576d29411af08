//! A SCSI disk or CD-ROM drive, apart from the transport that brings its commands.
//!
//! It does no I/O. It checks a command, and either answers it or says what the disk is to do.

mod block;
mod cdrom;
mod command;
mod identity;

use serde::{Deserialize, Serialize};

pub use block::MAX_TRANSFER_BLOCKS;
use block::Medium;
use cdrom::{MediaEvent, Tray};
pub use command::{Action, CDB_LEN, Cdb, Sense};
use command::{DONE, Outcome, opcode::*};
pub use identity::Identity;

use crate::Buffers;
use crate::disk::{CD_BLOCK, SECTOR};

/// All that commands and the host can change in a [`LogicalUnit`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnitState {
    /// News for the guest, with which its next command fails.
    attention: Option<Sense>,
    tray: Tray,
}

/// A disk or a CD-ROM drive, as the only unit of its target.
pub struct LogicalUnit {
    identity: Identity,
    pub state: UnitState,
}

impl LogicalUnit {
    pub fn new(identity: Identity, state: UnitState) -> Self {
        Self { identity, state }
    }

    pub fn is_cdrom(&self) -> bool {
        self.identity.is_cdrom
    }

    /// `size` is that of the image in bytes, or 0 if there is none.
    pub fn execute(&mut self, cdb: Cdb, data_out: &Buffers<'_>, size: u64) -> Outcome {
        const ONLY_WELL_KNOWN_UNITS: u8 = 1;
        let (is_cdrom, medium) = (self.identity.is_cdrom, self.medium(size));
        // These work whatever news is waiting, and but for the first they leave it there.
        match cdb.opcode() {
            REQUEST_SENSE => {
                let sense = self.state.attention.take().or(medium.err());
                return cdb.answer(sense.unwrap_or(Sense::NONE).to_bytes().into());
            }
            INQUIRY => return self.identity.inquiry(cdb),
            REPORT_LUNS if cdb.0[2] == ONLY_WELL_KNOWN_UNITS => return cdb.answer(vec![0; 8]),
            // The list is 8 bytes long, and its one entry is 0.
            REPORT_LUNS => return cdb.answer([8, 0, 0, 0].map(u32::to_be_bytes).concat()),
            GET_CONFIGURATION if is_cdrom => {
                return cdrom::configuration(cdb, medium.map_or(0, |disc| disc.blocks));
            }
            GET_EVENT_STATUS_NOTIFICATION if is_cdrom => {
                return self.state.tray.event_status(cdb, medium.is_ok());
            }
            _ => {}
        }
        if let Some(sense) = self.state.attention.take() {
            return Err(sense);
        }
        match cdb.opcode() {
            MODE_SENSE_6 | MODE_SENSE_10 => self.identity.mode_sense(cdb, self.state.tray),
            START_STOP_UNIT if is_cdrom => self.move_tray(cdb, size > 0),
            PREVENT_ALLOW_MEDIUM_REMOVAL if is_cdrom => {
                self.state.tray.is_locked = cdb.has_flag(4, 0x01);
                DONE
            }
            START_STOP_UNIT | PREVENT_ALLOW_MEDIUM_REMOVAL => DONE,
            READ_TOC if is_cdrom => cdrom::table_of_contents(cdb, medium?.blocks),
            READ_DISC_INFORMATION if is_cdrom => medium.and(cdrom::disc_information(cdb)),
            _ => medium?.execute(cdb, data_out),
        }
    }

    fn medium(&self, size: u64) -> Result<Medium, Sense> {
        let block_len = match self.identity.is_cdrom {
            true => CD_BLOCK,
            false => SECTOR,
        };
        match size / block_len {
            _ if self.state.tray.is_open => Err(Sense::TRAY_OPEN),
            0 => Err(Sense::NO_MEDIUM),
            blocks => Ok(Medium {
                block_len,
                blocks,
                read_only: self.identity.read_only,
            }),
        }
    }

    /// A disc that the guest ejects stays in the open tray, as in a real drive.
    fn move_tray(&mut self, cdb: Cdb, has_disc: bool) -> Outcome {
        const START: u8 = 0x01;
        const LOAD_OR_EJECT: u8 = 0x02;
        const POWER_CONDITION: u8 = 0xf0;
        let (tray, opens) = (&mut self.state.tray, !cdb.has_flag(4, START));
        let moves = cdb.has_flag(4, LOAD_OR_EJECT) && !cdb.has_flag(4, POWER_CONDITION);
        match opens {
            _ if !moves || opens == tray.is_open => {}
            true if tray.is_locked => return Err(Sense::REMOVAL_PREVENTED),
            true => (tray.is_open, tray.event) = (true, Some(MediaEvent::MediaRemoval)),
            false if has_disc => self.change_medium(true),
            false => tray.is_open = false,
        }
        DONE
    }

    /// Presses the drive's eject button, and tells whether the disc may be taken out now. If not,
    /// a guest that polls the drive learns of the wish, and may unlock it.
    pub fn request_eject(&mut self) -> bool {
        let tray = &mut self.state.tray;
        if tray.is_locked && !tray.is_open {
            // News of a new disc must not be lost.
            tray.event.get_or_insert(MediaEvent::EjectRequest);
            return false;
        }
        true
    }

    /// The drive is closed on another disc, or on none.
    pub fn change_medium(&mut self, has_disc: bool) {
        let event = match has_disc {
            true => MediaEvent::NewMedia,
            false => MediaEvent::MediaRemoval,
        };
        self.state = UnitState {
            attention: Some(Sense::MEDIUM_CHANGED),
            tray: Tray {
                event: Some(event),
                ..Tray::default()
            },
        };
    }

    /// Has the guest told of `sense`, unless a change of disc is waiting, which matters more.
    pub fn raise_attention(&mut self, sense: Sense) {
        if self.state.attention != Some(Sense::MEDIUM_CHANGED) {
            self.state.attention = Some(sense);
        }
    }

    /// The driver that may have locked the tray is gone.
    pub fn reset(&mut self) {
        self.state.tray.is_locked = false;
    }
}
