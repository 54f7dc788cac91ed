//! Kernels' names, without the parts that differ between compilers, and `--kernel`.

use anyhow::{Error, anyhow};
use cpp_demangle::{DemangleOptions, Symbol};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use crate::text::regex;

#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Name {
    /// With template arguments but no parameters.
    pub short: String,
    /// In full. Unlike the symbol, it is the same under every toolchain.
    pub signature: String,
    /// It was in a namespace named after a library's version, so another version of the library
    /// may give the same kernel other template arguments.
    pub is_versioned: bool,
}

impl Name {
    pub fn demangle(symbol: &str) -> Self {
        // Separate compilation gives `static` kernels a prefix with a hash in it.
        let mangled = regex!(r"^__nv_static_\d+_.*?_(_Z)").replace(symbol, "$1");
        let parsed = mangled.starts_with("_Z").then(|| Symbol::new(mangled.as_bytes()).ok());
        let print = |options: DemangleOptions| {
            let text = parsed.iter().flatten().find_map(|symbol| symbol.demangle(&options).ok());
            text.unwrap_or_else(|| symbol.into())
        };
        let options = DemangleOptions::new().no_return_type();
        Self::new(&print(options.no_params()), &print(options))
    }

    /// From a signature or a symbol, as a profiler prints it.
    pub fn printed(text: &str) -> Self {
        if text.starts_with("_Z") {
            return Self::demangle(text);
        }
        Self::new(text.rsplit_once('(').map_or(text, |(short, _)| short), text)
    }

    fn new(short: &str, signature: &str) -> Self {
        let version = regex!(r"\b(?:[A-Z]+|_V)_\d{6}\w*::|\b__\d+::");
        let made_up = regex!(r"(\(anonymous namespace\)|<unnamed>|_INTERNAL_\w+)::");
        let clean = |text: &str| made_up.replace_all(&version.replace_all(text, ""), "").into();
        Self {
            short: clean(short),
            signature: clean(signature),
            is_versioned: version.is_match(signature),
        }
    }

    /// The function's own identifier, with no namespace or template argument.
    pub fn identifier(&self) -> &str {
        let path = self.short.split('<').next().unwrap_or_default();
        path.rsplit([':', ' ']).next().unwrap_or(path)
    }
}

/// The kernels that were asked for. With no pattern, all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection(pub Vec<Regex>);

impl Selection {
    pub fn includes(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| pattern.is_match(name))
    }

    /// The error for a selection that includes none of `names`.
    pub fn matches_none<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Error {
        const SHOWN: usize = 20;
        let mut names: Vec<_> = names.into_iter().collect();
        names.sort_unstable();
        names.dedup();
        if names.is_empty() {
            return anyhow!("found no kernel; a template kernel needs an explicit instantiation");
        }
        if names.len() > SHOWN {
            names.splice(SHOWN.., ["…"]);
        }
        let patterns: Vec<_> = self.0.iter().map(Regex::as_str).collect();
        anyhow!("--kernel {} matches none of: {}", patterns.join(", "), names.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_what_differs_between_compilers() {
        for symbol in [
            "_Z5scalePfi",
            "_ZN36_GLOBAL__N__d23f47a4_4_h_cu_d0ccda815scaleEPfi",
            "_ZN18_INTERNAL_0123abcd5scaleEPfi",
            "__nv_static_25__d23f47a4_4_h_cu_d0ccda81__Z5scalePfi",
            "_ZN17CUB_200302_860_NS5scaleEPfi",
            "_ZN16_V_300200_SM_9005scaleEPfi",
        ] {
            let name = Name::demangle(symbol);
            assert_eq!([name.short, name.signature], ["scale", "scale(float*, int)"]);
        }
        assert_eq!(Name::demangle("_Z4tileILi3ELb0EEvPf").short, "tile<3, false>");
        // A C name that happens to spell a mangled type.
        assert_eq!(Name::demangle("f").short, "f");
        assert_eq!(Name::printed("void a::b<c::d>(int)").identifier(), "b");
    }
}
