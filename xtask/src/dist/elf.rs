//! Reads a program's ELF file for its architecture and the glibc versions that it needs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use object::Endianness;
use object::elf::{self, FileHeader64};
use object::read::elf::FileHeader;

#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    pub target: &'static str,
    /// The name that `uname -m` prints.
    pub kernel: &'static str,
    pub debian: &'static str,
}

/// Returns the program's architecture. Fails if the program needs a glibc later than `glibc`.
pub fn check(image: &[u8], glibc: &str) -> Result<Architecture> {
    let header = FileHeader64::<Endianness>::parse(image).context("not a 64-bit ELF file")?;
    let endian = header.endian()?;
    let sections = header.sections(endian, image)?;
    // A static program could not load libibverbs.
    let (mut libraries, link) = sections.gnu_verneed(endian, image)?.context("not linked with glibc")?;
    let strings = sections.strings(endian, image, link)?;
    let mut too_new = BTreeSet::new();
    while let Some((_, mut needs)) = libraries.next()? {
        while let Some(need) = needs.next()? {
            let name = String::from_utf8_lossy(need.name(endian, strings)?);
            if !provides(glibc, &name) {
                too_new.insert(name);
            }
        }
    }
    ensure!(too_new.is_empty(), "it needs {}, which glibc {glibc} lacks", Vec::from_iter(too_new).join(", "));

    let named = |target, kernel, debian| Architecture { target, kernel, debian };
    let known = [
        (elf::EM_X86_64, named("x86_64-unknown-linux-gnu", "x86_64", "amd64")),
        (elf::EM_AARCH64, named("aarch64-unknown-linux-gnu", "aarch64", "arm64")),
        (elf::EM_PPC64, named("powerpc64le-unknown-linux-gnu", "ppc64le", "ppc64el")),
        (elf::EM_RISCV, named("riscv64gc-unknown-linux-gnu", "riscv64", "riscv64")),
    ];
    let found = known.into_iter().find(|(machine, _)| *machine == header.e_machine(endian));
    Ok(found.filter(|_| endian == Endianness::Little).context("its architecture has no package name here")?.1)
}

/// Whether `glibc` has the symbol version `need`. One with no number (`GLIBC_ABI_DT_RELR`) is too new.
fn provides(glibc: &str, need: &str) -> bool {
    let numbers = |text: &str| text.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>();
    need.strip_prefix("GLIBC_")
        .is_none_or(|need| numbers(need).is_some_and(|need| Some(need) <= numbers(glibc)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        for need in ["GLIBC_2.2.5", "GLIBC_2.9", "GLIBC_2.28", "GCC_3.0"] {
            assert!(provides("2.28", need), "{need}");
        }
        for need in ["GLIBC_2.29", "GLIBC_2.100", "GLIBC_3.0", "GLIBC_ABI_DT_RELR"] {
            assert!(!provides("2.28", need), "{need}");
        }
    }

    #[test]
    fn a_real_program_is_refused_for_an_older_glibc() {
        let image = std::fs::read("/proc/self/exe").unwrap();
        assert!(check(&image, "99.0").unwrap().target.starts_with(std::env::consts::ARCH));
        assert!(check(&image, "2.3").unwrap_err().to_string().contains("needs GLIBC_2."));
        assert!(check(&image[..100], "99.0").is_err());
    }
}
