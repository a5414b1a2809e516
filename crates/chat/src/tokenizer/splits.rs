//! How byte-level GGUF tokenizers cut text into words. A file holds only a name for that, `tokenizer.ggml.pre`.

use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3: &str = concat!(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const FLINT: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const MINICPM5: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI: &str = concat!(
    r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// A word of the letters that had a case when DeepSeek listed them.
const CASED_WORD: &str = concat!(
    r"\s?[A-Za-z\x{b5}\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{1ba}\x{1bc}-\x{1bf}\x{1c4}-\x{293}\x{295}-\x{2af}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37b}-\x{37d}\x{37f}\x{386}\x{388}-\x{38a}\x{38c}\x{38e}-\x{3a1}\x{3a3}-\x{3f5}",
    r"\x{3f7}-\x{481}\x{48a}-\x{52f}\x{531}-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13f5}\x{13f8}-\x{13fd}",
    r"\x{1c90}-\x{1cba}\x{1cbd}-\x{1cbf}\x{1d00}-\x{1d2b}\x{1d6b}-\x{1d77}\x{1d79}-\x{1d9a}\x{1e00}-\x{1f15}",
    r"\x{1f18}-\x{1f1d}\x{1f20}-\x{1f45}\x{1f48}-\x{1f4d}\x{1f50}-\x{1f57}\x{1f59}\x{1f5b}\x{1f5d}\x{1f5f}-\x{1f7d}",
    r"\x{1f80}-\x{1fb4}\x{1fb6}-\x{1fbc}\x{1fbe}\x{1fc2}-\x{1fc4}\x{1fc6}-\x{1fcc}\x{1fd0}-\x{1fd3}\x{1fd6}-\x{1fdb}",
    r"\x{1fe0}-\x{1fec}\x{1ff2}-\x{1ff4}\x{1ff6}-\x{1ffc}\x{2102}\x{2107}\x{210a}-\x{2113}\x{2115}\x{2119}-\x{211d}",
    r"\x{2124}\x{2126}\x{2128}\x{212a}-\x{212d}\x{212f}-\x{2134}\x{2139}\x{213c}-\x{213f}\x{2145}-\x{2149}\x{214e}",
    r"\x{2183}\x{2184}\x{2c00}-\x{2c7b}\x{2c7e}-\x{2ce4}\x{2ceb}-\x{2cee}\x{2cf2}\x{2cf3}\x{a640}-\x{a66d}",
    r"\x{a680}-\x{a69b}\x{a722}-\x{a76f}\x{a771}-\x{a787}\x{a78b}-\x{a78e}\x{ab70}-\x{abbf}\x{fb00}-\x{fb06}",
    r"\x{fb13}-\x{fb17}\x{ff21}-\x{ff3a}\x{ff41}-\x{ff5a}\x{10400}-\x{1044f}\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}",
    r"\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}\x{118a0}-\x{118df}\x{1e900}-\x{1e943}]+",
);
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+";
const EASTERN: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
const HAN_AND_KANA: &str = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+";
const CLAUSE: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";

/// One way to cut text, and the names that it goes by.
pub(super) struct Splits {
    names: &'static [&'static str],
    /// Each cuts the pieces that the one before it left.
    patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token, whatever the merges say.
    pub whole_words: bool,
    /// Prompts get a BOS unless the file says otherwise.
    pub bos: bool,
    /// The original tokenizer composes characters first, which GGUF does not record.
    pub nfc: bool,
}

const fn plain(names: &'static [&'static str], patterns: &'static [&'static str]) -> Splits {
    Splits { names, patterns, whole_words: false, bos: false, nfc: false }
}

const ALL: &[Splits] = &[
    Splits {
        whole_words: true,
        bos: true,
        ..plain(&["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"], &[LLAMA3])
    },
    Splits { whole_words: true, bos: true, ..plain(&["tekken", "pixtral"], &[TEKKEN]) },
    Splits { nfc: true, ..plain(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    Splits { nfc: true, ..plain(&["qwen35"], &[QWEN35]) },
    plain(&["smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"], &[r"\p{N}", GPT2]),
    plain(&["gpt-2", "phi-2", "mpt", "olmo", "mellum", "trillion", "granite-docling"], &[GPT2]),
    Splits { nfc: true, ..plain(&["modern-bert"], &[GPT2]) },
    plain(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    plain(&["stablelm2", "megrez"], &[QWEN2]),
    plain(&["gpt-4o", "llama4"], &[GPT4O]),
    Splits { whole_words: true, ..plain(&["glm4", "glm5"], &[LLAMA3]) },
    plain(&["deepseek-v3", "joyai-llm"], &[r"\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK3]),
    plain(&["flint"], &[r"\p{N}{1,3}", HAN_AND_KANA, FLINT]),
    plain(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", EASTERN, r"\p{N}"]),
    plain(&["deepseek-llm"], &[r"[\r\n]", CASED_WORD, DEEPSEEK_PUNCTUATION, r"\s+$", EASTERN, r"\p{N}+"]),
    plain(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    Splits { whole_words: true, ..plain(&["minicpm5"], &[r"\p{N}{1,3}", MINICPM5]) },
    plain(&["kimi-k2"], &[KIMI]),
    Splits { nfc: true, ..plain(&["minimax-m2"], &[GPT4O]) },
    plain(&["poro-chat"], &[CLAUSE]),
    plain(&["viking"], &[CLAUSE, r"\p{N}"]),
    plain(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
];

/// Vocabularies that were converted before files named their splits, each known by tokens at their ids.
const LANDMARKS: [(&str, [(usize, &str); 2]); 2] = [
    ("llama-bpe", [(128_000, "<|begin_of_text|>"), (128_001, "<|end_of_text|>")]),
    ("qwen2", [(151_643, "<|endoftext|>"), (151_644, "<|im_start|>")]),
];

impl Splits {
    /// The name of the splits that go with a well-known vocabulary.
    pub fn recognize(tokens: &[String]) -> Option<&'static str> {
        let is_there = |&(id, text): &(usize, &str)| tokens.get(id).is_some_and(|token| token == text);
        LANDMARKS.iter().find(|(_, landmarks)| landmarks.iter().all(is_there)).map(|&(name, _)| name)
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|splits| splits.names.contains(&name))
    }

    pub fn names() -> String {
        ALL.iter().flat_map(|splits| splits.names).copied().collect::<Vec<_>>().join(", ")
    }

    pub fn pre_tokenizer(&self) -> tokenizers::Result<PreTokenizerWrapper> {
        let mut steps = Vec::new();
        for &pattern in self.patterns {
            steps.push(
                Split::new(SplitPattern::Regex(pattern.to_owned()), SplitDelimiterBehavior::Isolated, false)?.into(),
            );
        }
        steps.push(ByteLevel::new(false, false, false).into());
        Ok(Sequence::new(steps).into())
    }
}
