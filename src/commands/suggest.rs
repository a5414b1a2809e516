//! Shows the models that somebody with none could start with.

use std::io::Write;

use dalsegno_runtime::catalog::{Suggestion, SuggestionFit, suggestions};
use dalsegno_runtime::{DeviceOptions, Machine};
use indicatif::HumanBytes;

/// They are numbered from 1.
pub fn print(out: &mut impl Write, device: &DeviceOptions) -> anyhow::Result<Vec<Suggestion>> {
    let all = suggestions(&Machine::idle(device)?);
    let row = |(suggestion, number): (&Suggestion, usize)| {
        let fit = match suggestion.fit {
            SuggestionFit::Gpu => "yes, on the GPU",
            SuggestionFit::Offloaded => "yes, partly on the GPU",
            SuggestionFit::Cpu => "yes",
            SuggestionFit::TooLarge => "no",
        };
        let size = HumanBytes(suggestion.size).to_string();
        [number.to_string(), suggestion.id.into(), size, fit.into(), suggestion.description.into()]
    };
    super::table::print(out, ["", "NAME", "SIZE", "FITS", "FOR"], &Vec::from_iter(all.iter().zip(1..).map(row)))?;
    Ok(all)
}
