//! The choice of an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use super::neon::{Neon, NeonDot};
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{
    avx2::{Avx2, Avx2Vnni},
    avx512::{Avx512, Avx512Vnni},
};
use crate::error::{Result, fail};
use crate::kernels::matrix_unit::{self, MatrixUnit};

/// The instructions that the kernels run on.
#[derive(Debug, Clone, Copy)]
pub struct Isa {
    pub vectors: Vectors,
    /// If there is one, it takes the integer products of many rows.
    pub matrix_unit: Option<&'static dyn MatrixUnit>,
}

/// Vector instructions that this CPU has, and their extension for integer dot products if that is used.
#[derive(Debug, Clone, Copy)]
pub enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Option<Avx512Vnni>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2, Option<Avx2Vnni>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon, Option<NeonDot>),
    Portable(Portable),
}

impl Isa {
    /// The fastest vectors. A matrix unit may join them here once it has given the stored bits on real hardware.
    pub fn best() -> Isa {
        Isa { vectors: Vectors::available().next().unwrap_or(Vectors::Portable(Portable)), matrix_unit: None }
    }

    /// All that this CPU has.
    pub fn available() -> Vec<Isa> {
        let with_unit = matrix_unit::detect().map(|unit| Isa { matrix_unit: Some(unit), ..Self::best() });
        with_unit.into_iter().chain(Vectors::available().map(|vectors| Isa { vectors, matrix_unit: None })).collect()
    }

    /// The one that `NEXTOK_ISA` names, or else the best.
    pub fn from_environment() -> Result<Isa> {
        let wanted = std::env::var_os("NEXTOK_ISA").unwrap_or_default();
        if wanted.is_empty() {
            return Ok(Self::best());
        }
        let available = Self::available();
        if let Some(&isa) = available.iter().find(|isa| wanted.eq_ignore_ascii_case(isa.name())) {
            return Ok(isa);
        }
        let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
        fail!(Device, "NEXTOK_ISA is {wanted:?}, but this CPU offers only {}; name one or unset it", names.join(", "))
    }

    pub fn name(self) -> &'static str {
        self.matrix_unit.map_or(self.vectors.name(), MatrixUnit::name)
    }
}

impl Vectors {
    /// Fastest first.
    fn available() -> impl Iterator<Item = Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().zip(Avx512Vnni::detect()).map(|(s, dot)| Self::Avx512(s, Some(dot))),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(|s| Self::Avx512(s, None)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().zip(Avx2Vnni::detect()).map(|(s, dot)| Self::Avx2(s, Some(dot))),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(|s| Self::Avx2(s, None)),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().zip(NeonDot::detect()).map(|(s, dot)| Self::Neon(s, Some(dot))),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(|s| Self::Neon(s, None)),
            Some(Self::Portable(Portable)),
        ];
        detected.into_iter().flatten()
    }

    fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, dot) => dot.map_or("avx512", |_| "avx512-vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_, dot) => dot.map_or("avx2", |_| "avx2-vnni"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_, dot) => dot.map_or("neon", |_| "neon-dot"),
            Self::Portable(_) => "portable",
        }
    }
}

/// `dispatch!(isa, |s| body)` compiles `body` once for each [`Simd`](super::Simd), and runs the one that `isa` names.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {{
        use $crate::kernels::simd::{Vectors, enabled};
        match $isa.vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512($s, _) => enabled!($s, $body),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2($s, _) => enabled!($s, $body),
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon($s, _) => enabled!($s, $body),
            Vectors::Portable($s) => enabled!($s, $body),
        }
    }};
}

/// As [`dispatch`], for each [`Dot`](super::Dot).
macro_rules! dispatch_dot {
    ($isa:expr, |$d:ident| $body:expr) => {{
        use $crate::kernels::simd::{Vectors, enabled};
        match $isa.vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512(_, Some($d)) => enabled!($d, $body),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512($d, None) => enabled!($d, $body),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(_, Some($d)) => enabled!($d, $body),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2($d, None) => enabled!($d, $body),
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(_, Some($d)) => enabled!($d, $body),
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon($d, None) => enabled!($d, $body),
            Vectors::Portable($d) => enabled!($d, $body),
        }
    }};
}

pub(crate) use {dispatch, dispatch_dot};
