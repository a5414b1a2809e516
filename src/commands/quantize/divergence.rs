//! How far a quantized model's next-token distributions lie from its source's, along one text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use dalsegno_chat::Chat;
use dalsegno_plan::{Plan, Token};

pub const SAMPLE: &str = include_str!("sample.txt");

const MAX_TOKENS: usize = 512;
/// Each model's logits are held whole, so a large vocabulary gets fewer tokens.
const MAX_LOGITS: usize = 1 << 25;
const MAX_TEXT_BYTES: u64 = 64 << 10;

pub struct Divergence {
    /// KL(source ‖ quantized) in nats, over the positions.
    pub mean: f64,
    /// The share of positions at which both put the same token first.
    pub agreement: f64,
}

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}

pub fn tokens(chat: &Chat, text: &str, plan: &Plan) -> anyhow::Result<Vec<Token>> {
    let mut tokens = chat.tokenizer().encode(text)?;
    tokens.truncate(MAX_TOKENS.min(MAX_LOGITS / plan.vocabulary()).min(plan.context));
    ensure!(!tokens.is_empty(), "the text to measure on is empty");
    Ok(tokens)
}

impl Divergence {
    pub fn of(source: &Plan, quantized: &Plan, tokens: &[Token], threads: Option<usize>) -> anyhow::Result<Self> {
        let logits = |plan| dalsegno_cpu::streamed_logits(plan, tokens, threads);
        let (theirs, ours, width) = (logits(source)?, logits(quantized)?, source.vocabulary());
        let (mut sum, mut same) = (0.0, 0);
        for (theirs, ours) in theirs.chunks_exact(width).zip(ours.chunks_exact(width)) {
            let (divergence, agrees) = divergence(theirs, ours);
            (sum, same) = (sum + divergence, same + usize::from(agrees));
        }
        ensure!(sum.is_finite(), "the model's logits are not finite; its weights may be damaged");
        Ok(Self { mean: sum / tokens.len() as f64, agreement: same as f64 / tokens.len() as f64 })
    }
}

/// Of the softmax of `q` from that of `p`, and whether their largest logits are at one place.
fn divergence(p: &[f32], q: &[f32]) -> (f64, bool) {
    let (mut p_top, mut q_top) = (0, 0);
    for index in 0..p.len() {
        p_top = if p[index] > p[p_top] { index } else { p_top };
        q_top = if q[index] > q[q_top] { index } else { q_top };
    }
    let (mut p_total, mut q_total, mut gap) = (0.0, 0.0, 0.0);
    for index in 0..p.len() {
        let (p, q) = (f64::from(p[index] - p[p_top]), f64::from(q[index] - q[q_top]));
        let weight = p.exp();
        (p_total, q_total, gap) = (p_total + weight, q_total + q.exp(), gap + weight * (p - q));
    }
    (gap / p_total + (q_total / p_total).ln(), p_top == q_top)
}
