//! GGUF's numbers for the types of tensors and of whole files.

use crate::checkpoint::tensors::Stored;
use crate::quant::Quant;

/// The name of each type, indexed by its number. A type that was withdrawn has an empty name.
#[rustfmt::skip]
const TENSOR_TYPES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S",
    "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M",
    "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4",
    "NVFP4", "Q1_0", "Q2_0", "F8_E4M3",
];

/// The encoding with this number, or the name of one that we do not run.
pub fn tensor_type(number: u32) -> Result<Stored, String> {
    match TENSOR_TYPES.get(number as usize).copied().unwrap_or_default() {
        "F32" => Ok(Stored::F32),
        "F16" => Ok(Stored::F16),
        "BF16" => Ok(Stored::Bf16),
        "" => Err(format!("number {number}")),
        name => Quant::ALL.into_iter().find(|quant| quant.name() == name).map(Stored::Quant).ok_or_else(|| name.into()),
    }
}

/// The name of a `general.file_type` that is a mixture of types that we run.
pub fn file_type(number: u64) -> Option<&'static str> {
    Some(match number {
        2 => "Q4_0",
        3 => "Q4_1",
        7 => "Q8_0",
        8 => "Q5_0",
        9 => "Q5_1",
        10 => "Q2_K",
        11 => "Q3_K_S",
        12 => "Q3_K_M",
        13 => "Q3_K_L",
        14 => "Q4_K_S",
        15 => "Q4_K_M",
        16 => "Q5_K_S",
        17 => "Q5_K_M",
        18 => "Q6_K",
        21 => "Q2_K_S",
        25 => "IQ4_NL",
        30 => "IQ4_XS",
        _ => return None,
    })
}
