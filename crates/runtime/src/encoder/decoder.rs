//! Embeds texts with a decoder, which reads each as it reads a prompt, into pages that are free again afterwards.

use dalsegno_encoder::{Pooled, Pooling, Text};
use dalsegno_models::Recipe;
use dalsegno_plan::{Backend, BackendError, Holding};

/// The vectors of the first of `texts`: as many as there are pages for, and at least one.
pub(super) fn embed(
    backend: &mut dyn Backend,
    texts: &[Text],
    recipe: &Recipe,
    width: usize,
    pause: &mut dyn FnMut(),
) -> Result<Vec<Vec<f32>>, BackendError> {
    let mut holdings = Vec::new();
    for text in texts {
        let mut holding = Holding::default();
        if !holding.extend(backend, text.tokens.len()) {
            holding.release(backend);
            break;
        }
        holdings.push(holding);
    }
    let mut pooled: Vec<_> = holdings.iter().map(|_| Pooled::new(&recipe.pooling, width)).collect();
    let outcome = read(backend, texts, &holdings, recipe.pooling == [Pooling::Last], &mut pooled, pause);
    holdings.into_iter().for_each(|holding| holding.release(backend));
    outcome?;
    if pooled.is_empty() {
        return Err(BackendError::Memory("the device has no room for this text's keys and values".into()));
    }
    Ok(pooled.into_iter().map(Pooled::finish).collect())
}

fn read(
    backend: &mut dyn Backend,
    texts: &[Text],
    holdings: &[Holding],
    only_last: bool,
    pooled: &mut [Pooled],
    pause: &mut dyn FnMut(),
) -> Result<(), BackendError> {
    let limits = backend.limits();
    let (mut index, mut start) = (0, 0);
    while index < holdings.len() {
        let (mut windows, mut owners) = (Vec::new(), Vec::new());
        let mut room = if only_last { limits.rows } else { limits.outputs };
        while index < holdings.len() && room > 0 && owners.len() < limits.outputs {
            let rest = &texts[index].tokens[start..];
            let count = room.min(rest.len());
            let outputs = if only_last { usize::from(count == rest.len()) } else { count };
            windows.push(holdings[index].window(start, &rest[..count], outputs));
            owners.extend(std::iter::repeat_n(index, outputs));
            (index, start) = if count == rest.len() { (index + 1, 0) } else { (index, start + count) };
            room -= count;
        }
        pause();
        backend.forward(&windows)?;
        for (output, owner) in owners.into_iter().enumerate() {
            pooled[owner].push(&backend.logits(output)?);
        }
    }
    Ok(())
}
