//! Shorthand for the AML that the DSDT repeats.

use std::ops::Range;

use acpi_tables::aml::*;
use acpi_tables::{Aml, AmlSink};

/// AML that is encoded already. Unlike the types of `acpi_tables` it borrows nothing, so a function
/// can return it and a loop can collect it.
#[derive(Default)]
pub struct Terms(pub Vec<u8>);

impl Terms {
    pub fn of(terms: &[&dyn Aml]) -> Self {
        terms.iter().map(|term| Self(encode(*term))).collect()
    }
}

impl FromIterator<Terms> for Terms {
    fn from_iter<I: IntoIterator<Item = Terms>>(parts: I) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }
}

impl Aml for Terms {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

pub fn encode(term: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    term.to_aml_bytes(&mut bytes);
    bytes
}

pub fn name(name: &str, value: &dyn Aml) -> Name {
    Name::new(name.into(), value)
}

pub fn resources(list: &[&dyn Aml]) -> Name {
    name("_CRS", &ResourceTemplate::new(list.into()))
}

pub fn ports(range: Range<u64>) -> IO {
    let start = range.start as u16;
    IO::new(start, start, 1, (range.end - range.start) as u8)
}

pub fn memory(range: Range<u64>) -> Memory32Fixed {
    Memory32Fixed::new(true, range.start as u32, (range.end - range.start) as u32)
}

pub fn edge_interrupt(pin: u32) -> Interrupt {
    Interrupt::new(true, true, false, false, pin)
}

pub fn level_interrupt(pin: u32) -> Interrupt {
    Interrupt::new(true, false, false, false, pin)
}

/// A device that the guest finds by its hardware id.
pub fn device(path: &str, id: &'static str, members: &[&dyn Aml]) -> Terms {
    let id = match id.starts_with("PNP") {
        true => name("_HID", &EISAName::new(id)),
        false => name("_HID", &id),
    };
    Terms::of(&[&Device::new(
        path.into(),
        [&[&id as &dyn Aml], members].concat(),
    )])
}

/// A method that is not serialized. The guest parses a serialized one when it loads the table.
pub fn method(path: &str, arguments: u8, body: &[&dyn Aml]) -> Terms {
    Terms::of(&[&Method::new(path.into(), arguments, false, body.into())])
}

pub fn call(path: &str, arguments: &[&dyn Aml]) -> Terms {
    Terms::of(&[&MethodCall::new(path.into(), arguments.into())])
}

pub fn when(condition: &dyn Aml, body: &[&dyn Aml]) -> Terms {
    Terms::of(&[&If::new(condition, body.into())])
}

/// Gives names to the registers at `ports`, in order. Each has `bits` bits.
pub fn registers(region: &str, ports: Range<u64>, bits: usize, names: &[&str]) -> Terms {
    let access = match bits {
        8 => FieldAccessType::Byte,
        _ => FieldAccessType::DWord,
    };
    let field = |name: &&str| {
        let name = name
            .as_bytes()
            .try_into()
            .expect("an ACPI name has four characters");
        FieldEntry::Named(name, bits)
    };
    let fields = names.iter().map(field);
    let len = ports.end - ports.start;
    Terms::of(&[
        &OpRegion::new(region.into(), OpRegionSpace::SystemIO, &ports.start, &len),
        &Field::new(
            region.into(),
            access,
            FieldLockRule::NoLock,
            FieldUpdateRule::Preserve,
            fields.collect(),
        ),
    ])
}
