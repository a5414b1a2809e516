//! Stop strings over streamed text.
//!
//! The text ends before the stop that is completed first (the longest, if several end together), however it was cut
//! into pieces. Only a tail that may still become a stop is held back. Each stop is followed by Knuth, Morris and
//! Pratt's method, so the work is linear in the text.

/// Passes text on until a stop string appears in it.
#[derive(Clone, Debug)]
pub struct StopMatcher {
    stops: Vec<Stop>,
    stopped: Option<usize>,
}

#[derive(Clone, Debug)]
struct Stop {
    text: String,
    /// `borders[n]` is the length of the longest proper prefix of `text[..n]` that is also its suffix.
    borders: Vec<usize>,
    /// How many bytes of `text` the stream ends with.
    matched: usize,
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self { borders: vec![0, 0], text, matched: 0 };
        for &byte in &stop.text.as_bytes()[1..] {
            stop.borders.push(stop.step(stop.borders[stop.borders.len() - 1], byte));
        }
        stop
    }

    fn step(&self, mut matched: usize, byte: u8) -> usize {
        let text = self.text.as_bytes();
        while matched > 0 && text[matched] != byte {
            matched = self.borders[matched];
        }
        matched + usize::from(text[matched] == byte)
    }
}

impl StopMatcher {
    /// Watches for `stops`. Empty ones are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|text: &String| !text.is_empty());
        Self { stops: stops.map(Stop::new).collect(), stopped: None }
    }

    /// Takes the next piece of the stream and returns what is now known to lie before any stop.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped.is_some() {
            return String::new();
        }
        let Some((leader, held)) = self.longest_match() else { return text.to_owned() };
        let mut read = 0;
        for byte in text.bytes() {
            read += 1;
            let mut completed = 0;
            for (index, stop) in self.stops.iter_mut().enumerate() {
                stop.matched = stop.step(stop.matched, byte);
                if stop.matched == stop.text.len() && stop.matched > completed {
                    (completed, self.stopped) = (stop.matched, Some(index));
                }
            }
            if self.stopped.is_some() {
                break;
            }
        }
        let kept = match self.stopped {
            Some(index) => self.stops[index].matched,
            None => self.longest_match().map_or(0, |(_, matched)| matched),
        };
        // What was held back is the start of a stop, so it needs no buffer.
        let free = held + read - kept;
        [&self.stops[leader].text[..free.min(held)], &text[..free.saturating_sub(held)]].concat()
    }

    /// The stop that ended the stream, if one has.
    pub fn stopped(&self) -> Option<&str> {
        self.stopped.map(|index| self.stops[index].text.as_str())
    }

    /// Ends the stream and returns what was held back.
    pub fn finish(&mut self) -> String {
        let held = match self.longest_match() {
            Some((leader, held)) if self.stopped.is_none() => self.stops[leader].text[..held].to_owned(),
            _ => String::new(),
        };
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
        held
    }

    /// The stop that the stream has gone furthest into, and how far.
    fn longest_match(&self) -> Option<(usize, usize)> {
        self.stops.iter().map(|stop| stop.matched).enumerate().max_by_key(|&(_, matched)| matched)
    }
}
