//! Custom CPU templates: bit-by-bit changes to CPUID and to model-specific registers.

use serde::{Deserialize, Serialize};

/// In a config file, a template may be given by its path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "a path, or an object with cpuid_modifiers and msr_modifiers"
)]
pub enum CpuConfigSource {
    Path(String),
    Inline(CpuConfig),
}

/// A custom CPU template: changes to the CPUID and the MSRs that a guest sees.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[serde(default)]
pub struct CpuConfig {
    /// Numbers of KVM capabilities that the host must have. One after `!` is not checked.
    pub kvm_capabilities: Vec<String>,
    pub cpuid_modifiers: Vec<CpuidLeafModifier>,
    pub msr_modifiers: Vec<MsrModifier>,
}

/// The changes to one CPUID leaf.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CpuidLeafModifier {
    pub leaf: Number,
    pub subleaf: Number,
    pub flags: u32,
    pub modifiers: Vec<CpuidRegisterModifier>,
}

/// The bits to set and to clear in one register of a leaf.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CpuidRegisterModifier {
    pub register: CpuidRegister,
    pub bitmap: Bitmap,
}

/// One of the four registers that CPUID fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuidRegister {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// The bits to set and to clear in one model-specific register.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MsrModifier {
    pub addr: Number,
    pub bitmap: Bitmap,
}

/// A number in a string: decimal, or after `0x` or `0b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Number(pub u32);

impl TryFrom<String> for Number {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_at_checked(2) {
            Some(("0x", digits)) => u32::from_str_radix(digits, 16),
            Some(("0b", digits)) => u32::from_str_radix(digits, 2),
            _ => text.parse(),
        }
        .map(Self)
        .map_err(|_| format!("{text:?} is not a 32-bit number such as \"0x1f\""))
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        format!("{:#x}", number.0)
    }
}

/// Bits to clear (`0`), set (`1`) and keep (`x`), such as `0b1xx0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bitmap {
    mask: u64,
    value: u64,
}

impl Bitmap {
    /// Replaces the bits in `mask` with those of `value`.
    pub fn new(mask: u64, value: u64) -> Self {
        Self {
            mask,
            value: value & mask,
        }
    }

    pub fn apply(self, register: u64) -> u64 {
        register & !self.mask | self.value
    }
}

impl TryFrom<String> for Bitmap {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let digits = text.strip_prefix("0b").unwrap_or(&text).replace('_', "");
        if digits.len() > 64 || !digits.chars().all(|digit| "01x".contains(digit)) {
            return Err(format!(
                "{text:?} is not a bitmap of up to 64 of 0, 1 and x"
            ));
        }
        let bits = |wanted: &str| {
            let shift_in = |bits, digit| bits << 1 | u64::from(wanted.contains(digit));
            digits.chars().fold(0, shift_in)
        };
        Ok(Self {
            mask: bits("01"),
            value: bits("1"),
        })
    }
}

impl From<Bitmap> for String {
    fn from(bitmap: Bitmap) -> Self {
        let digit = |bit: u32| match (bitmap.mask >> bit & 1, bitmap.value >> bit & 1) {
            (0, _) => 'x',
            (_, 0) => '0',
            _ => '1',
        };
        let width = (64 - bitmap.mask.leading_zeros()).max(32);
        "0b".chars().chain((0..width).rev().map(digit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bitmap_sets_clears_and_keeps() {
        let bitmap = Bitmap::try_from("0b1x_0x".to_owned()).unwrap();
        assert_eq!(bitmap.apply(0xf7), 0xfd);
        assert_eq!(Bitmap::try_from(String::from(bitmap)), Ok(bitmap));
        assert!(Bitmap::try_from("0b2".to_owned()).is_err());
    }
}
