//! The models that are offered to somebody who has none.

use crate::{Machine, MemoryId};

/// Hub id, megabytes to download, and what it is for. The smallest is first.
const MODELS: [(&str, u64, &str); 6] = [
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 730, "Tiny and quick, to try things out"),
    ("unsloth/Qwen3-1.7B-GGUF:Q4_K_M", 1_110, "Small, with reasoning and tools"),
    ("unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", 2_500, "Everyday chat on a laptop"),
    ("unsloth/Qwen3-8B-GGUF:Q4_K_M", 5_030, "Chat, reasoning and tools"),
    ("ggml-org/gpt-oss-20b-GGUF", 12_100, "Reasoning and agents; quick for its size"),
    ("unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M", 18_600, "Code and agents; quick for its size"),
];

/// Beside its weights, a model is taken to need this part of them and so many bytes, for a short conversation.
const OVERHEAD_SHARE: u64 = 8;
const OVERHEAD_BYTES: u64 = 512 << 20;

/// A model to start with.
pub struct Suggestion {
    /// What to download.
    pub id: &'static str,
    /// About how many bytes that is.
    pub size: u64,
    /// What it is for.
    pub description: &'static str,
    /// Judged by its size alone. A download first checks its headers.
    pub fit: SuggestionFit,
}

/// Where a model would run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SuggestionFit {
    /// Wholly on a GPU.
    Gpu,
    /// On a GPU, with some of its weights in main memory.
    Offloaded,
    /// On the CPU.
    Cpu,
    /// Nowhere.
    TooLarge,
}

impl SuggestionFit {
    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Offloaded => "offloaded",
            Self::Cpu => "cpu",
            Self::TooLarge => "too_large",
        }
    }
}

/// All of them, each with its fit within the machine's limits.
pub fn suggestions(machine: &Machine) -> Vec<Suggestion> {
    let room = |memory: MemoryId| machine.budget().room()[memory] as u64;
    let (first, all) = (&machine.devices[0], machine.memories().map(room).sum());
    let suggest = |&(id, megabytes, description): &(_, u64, _)| {
        let size = megabytes * 1_000_000;
        let fit = match size + size / OVERHEAD_SHARE + OVERHEAD_BYTES {
            needed if needed > all => SuggestionFit::TooLarge,
            _ if !first.is_gpu() => SuggestionFit::Cpu,
            needed if needed > room(first.memory) => SuggestionFit::Offloaded,
            _ => SuggestionFit::Gpu,
        };
        Suggestion { id, size, description, fit }
    };
    MODELS.iter().map(suggest).collect()
}
