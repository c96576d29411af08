//! What a CD-ROM drive has that a disk has not, from MMC-5: a tray, and discs with one data track.

use serde::{Deserialize, Serialize};

use super::command::{Cdb, Outcome, Sense, with_length};

const BLOCKS_PER_SECOND: u64 = 75;
/// A larger disc is a DVD.
const MAX_CD_BLOCKS: u64 = 80 * 60 * BLOCKS_PER_SECOND;

const NO_PROFILE: u8 = 0;
const CD_ROM: u8 = 0x08;
const DVD_ROM: u8 = 0x10;

/// A tray that can be ejected and locked, as the features and the mode page both say it.
const MECHANISM: u8 = 0x29;

/// Something that the guest has yet to hear of when it polls the drive.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum MediaEvent {
    EjectRequest = 1,
    NewMedia = 2,
    MediaRemoval = 3,
}

/// The tray of a CD-ROM drive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tray {
    pub is_open: bool,
    /// The guest is using the disc, and has forbidden its removal.
    pub is_locked: bool,
    pub event: Option<MediaEvent>,
}

impl Tray {
    pub fn event_status(&mut self, cdb: Cdb, has_disc: bool) -> Outcome {
        const POLLED: u8 = 0x01;
        const MEDIA_CLASS: u8 = 4;
        const SUPPORTED: u8 = 1 << MEDIA_CLASS;
        const NO_EVENT_AVAILABLE: u8 = 0x80;
        if !cdb.has_flag(1, POLLED) {
            return Err(Sense::INVALID_FIELD);
        }
        if !cdb.has_flag(4, SUPPORTED) {
            return cdb.answer(with_length(2, &[NO_EVENT_AVAILABLE, SUPPORTED]));
        }
        // An event stays until a command has room for more than the header.
        let event = self.event.take_if(|_| cdb.number(7..9) > 4);
        let event = event.map_or(0, |event| event as u8);
        let status = u8::from(has_disc) << 1 | u8::from(self.is_open);
        cdb.answer(with_length(
            2,
            &[MEDIA_CLASS, SUPPORTED, event, status, 0, 0],
        ))
    }

    /// The body of the mode page of capabilities.
    pub fn capabilities(self) -> Vec<u8> {
        const READS_CD_R_CD_RW_AND_DVD: u8 = 0x0b;
        /// In kB/s: what is called 50x.
        const SPEED: [u8; 2] = 8800_u16.to_be_bytes();
        let mut page = vec![0; 20];
        page[0] = READS_CD_R_CD_RW_AND_DVD;
        page[4] = MECHANISM | u8::from(self.is_locked) << 1;
        page[6..8].copy_from_slice(&SPEED);
        page[12..14].copy_from_slice(&SPEED);
        page
    }
}

/// The drive's features, and the kind of disc that is in it, which has `blocks`.
pub(super) fn configuration(cdb: Cdb, blocks: u64) -> Outcome {
    const PERSISTENT_AND_CURRENT: u8 = 0x03;
    const ONLY_ONE: u8 = 2;
    let current = match blocks {
        0 => NO_PROFILE,
        1..=MAX_CD_BLOCKS => CD_ROM,
        _ => DVD_ROM,
    };
    let profiles = [DVD_ROM, CD_ROM].map(|profile| [0, profile, (profile == current).into(), 0]);
    let features: [(u8, &[u8]); 3] = [
        (0, profiles.as_flattened()),
        // The core feature, which names the interface: SCSI.
        (1, &[0, 0, 0, 1]),
        // The medium is removable.
        (3, &[MECHANISM, 0, 0, 0]),
    ];
    let first = cdb.number(2..4);
    let last = match cdb.0[1] & 0x03 {
        ONLY_ONE => first,
        _ => u64::MAX,
    };
    let mut body = vec![0, 0, 0, current];
    for (code, data) in features {
        if (first..=last).contains(&code.into()) {
            body.extend([0, code, PERSISTENT_AND_CURRENT]);
            body.extend(with_length(1, data));
        }
    }
    cdb.answer(with_length(4, &body))
}

pub(super) fn table_of_contents(cdb: Cdb, blocks: u64) -> Outcome {
    const TRACKS: u8 = 0;
    const LAST_SESSION: u8 = 1;
    const DATA_TRACK: u8 = 0x14;
    const LEAD_OUT: u8 = 0xaa;
    const AS_TIME: u8 = 0x02;
    // Old drives had the format in the control byte, and Linux still puts it there.
    let format = match cdb.0[2] & 0x0f {
        0 => cdb.0[9] >> 6,
        format => format,
    };
    let entries: &[(u8, u64)] = match (format, cdb.0[6]) {
        (TRACKS, 0 | 1) => &[(1, 0), (LEAD_OUT, blocks)],
        (TRACKS, LEAD_OUT) => &[(LEAD_OUT, blocks)],
        (LAST_SESSION, _) => &[(1, 0)],
        _ => return Err(Sense::INVALID_FIELD),
    };
    // The first and the last track, or session.
    let mut body = vec![1, 1];
    for &(track, block) in entries {
        body.extend([0, DATA_TRACK, track, 0]);
        body.extend(match cdb.has_flag(1, AS_TIME) {
            true => playing_time(block),
            false => u32::try_from(block).unwrap_or(u32::MAX).to_be_bytes(),
        });
    }
    cdb.answer(with_length(2, &body))
}

/// Minutes, seconds and frames. The first block comes after two seconds of silence.
fn playing_time(block: u64) -> [u8; 4] {
    let seconds = block / BLOCKS_PER_SECOND + 2;
    let minutes = u8::try_from(seconds / 60).unwrap_or(u8::MAX);
    let frames = block % BLOCKS_PER_SECOND;
    [0, minutes, (seconds % 60) as u8, frames as u8]
}

pub(super) fn disc_information(cdb: Cdb) -> Outcome {
    const FINALIZED: u8 = 0x0e;
    const UNRESTRICTED_USE: u8 = 0x20;
    // Only the standard kind of information.
    if cdb.has_flag(1, 0x07) {
        return Err(Sense::INVALID_FIELD);
    }
    // One session, which has the one track.
    let mut body = vec![FINALIZED, 1, 1, 1, 1, UNRESTRICTED_USE];
    body.resize(32, 0);
    cdb.answer(with_length(2, &body))
}
