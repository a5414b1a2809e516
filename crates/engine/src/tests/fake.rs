//! A back end whose logits hash everything that it reads back through the pages, and the same model without pages.
//!
//! It panics when the engine breaks the [`Backend`] contract. Any wrong page, position or token changes every later
//! logit.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dalsegno_plan::sampling::{self, Adjustment, Choice, Pick, Picked, noise_key};
use dalsegno_plan::{Backend, BackendError, Layout, Limits, PAGE_TOKENS, PageId, PagePool, StateId, Window};

use crate::{EngineError, Event, Finish, Request, Token, Usage};

pub(super) const VOCABULARY: usize = 40;
pub(super) const PAGE_BYTES: usize = size_of::<[f32; PAGE_TOKENS]>();

/// Where a row is in its stream and batch.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) position: usize,
    /// Rows in the batch.
    pub(super) rows: usize,
    /// Windows in the batch.
    pub(super) windows: usize,
}

/// What a test can see after the back end has been handed over.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) pages: HashMap<PageId, [f32; PAGE_TOKENS]>,
    /// The start and length of each window of each batch.
    pub(super) batches: Vec<Vec<(usize, usize)>>,
}

pub(super) struct Fake {
    pub(super) limits: Limits,
    pub(super) layout: Layout,
    /// The pages that it really has.
    pub(super) memory: usize,
    /// Whether a row adds its terms backwards: a planted fault.
    pub(super) reverses: fn(Row) -> bool,
    /// Changes each logit, given the row's position and the token that the logit is for.
    pub(super) distort: fn(usize, Token, f32) -> f32,
    /// Runs before each batch.
    pub(super) before_batch: Box<dyn FnMut() -> Result<(), BackendError> + Send>,
    pub(super) ledger: Arc<Mutex<Ledger>>,
    pub(super) logits: Vec<Vec<f32>>,
}

impl Fake {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            layout: Layout { pools: vec![PagePool { window: None, page_bytes: PAGE_BYTES }], state: Vec::new() },
            memory: limits.bytes / PAGE_BYTES,
            reverses: |_| false,
            distort: |_, _, logit| logit,
            before_batch: Box::new(|| Ok(())),
            ledger: Arc::default(),
            logits: Vec::new(),
        }
    }
}

impl Backend for Fake {
    fn describe(&self) -> String {
        "a fake".into()
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn arithmetic(&self) -> String {
        "fake".into()
    }

    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn take_page(&mut self, pool: usize) -> Option<PageId> {
        assert_eq!(pool, 0);
        let pages = &mut self.ledger.lock().unwrap().pages;
        let page = (0..self.memory as u32).map(PageId).find(|page| !pages.contains_key(page))?;
        pages.insert(page, [f32::NAN; PAGE_TOKENS]);
        Some(page)
    }

    fn free_page(&mut self, page: PageId) {
        self.ledger.lock().unwrap().pages.remove(&page).expect("the page is held");
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), BackendError> {
        let mut bytes = [0; PAGE_BYTES];
        self.read_pages(&[from], &mut bytes)?;
        self.write_pages(&[to], &bytes)
    }

    fn read_pages(&mut self, pages: &[PageId], bytes: &mut [u8]) -> Result<(), BackendError> {
        let ledger = self.ledger.lock().unwrap();
        let values = pages.iter().flat_map(|page| ledger.pages[page]);
        bytes.copy_from_slice(&values.flat_map(f32::to_le_bytes).collect::<Vec<_>>());
        Ok(())
    }

    fn write_pages(&mut self, pages: &[PageId], bytes: &[u8]) -> Result<(), BackendError> {
        let mut ledger = self.ledger.lock().unwrap();
        for (page, bytes) in pages.iter().zip(bytes.chunks(PAGE_BYTES)) {
            *ledger.pages.get_mut(page).expect("the page is held") =
                std::array::from_fn(|token| f32::from_le_bytes(bytes.as_chunks().0[token]));
        }
        Ok(())
    }

    fn take_state(&mut self) -> Option<StateId> {
        None
    }

    fn free_state(&mut self, _: StateId) {
        panic!("the fake has no recurrent state")
    }

    fn copy_state(&mut self, _: StateId, _: StateId) -> Result<(), BackendError> {
        panic!("the fake has no recurrent state")
    }

    fn read_state(&mut self, _: StateId, _: &mut [f32]) -> Result<(), BackendError> {
        panic!("the fake has no recurrent state")
    }

    fn write_state(&mut self, _: StateId, _: &[f32]) -> Result<(), BackendError> {
        panic!("the fake has no recurrent state")
    }

    fn forward(&mut self, windows: &[Window<'_>]) -> Result<(), BackendError> {
        (self.before_batch)()?;
        let rows = windows.iter().map(|window| window.tokens.len()).sum();
        assert!(rows <= self.limits.rows);
        assert!(windows.iter().map(|window| window.outputs).sum::<usize>() <= self.limits.outputs);
        let mut seen = HashSet::new();
        assert!(windows.iter().flat_map(|window| &window.pages[0]).all(|page| seen.insert(page)));

        let mut ledger = self.ledger.lock().unwrap();
        ledger.batches.push(windows.iter().map(|window| (window.start, window.tokens.len())).collect());
        self.logits.clear();
        for window in windows {
            let (end, pages) = (window.positions().end, window.pages[0].iter().copied().flatten().collect::<Vec<_>>());
            assert!(window.start < end && window.outputs <= window.tokens.len());
            assert_eq!(pages.len(), end.div_ceil(PAGE_TOKENS), "pages are taken only as tokens need them");
            for (position, &token) in (window.start..).zip(window.tokens) {
                assert!((token as usize) < VOCABULARY);
                let reversed = (self.reverses)(Row { position, rows, windows: windows.len() });
                let page = ledger.pages.get_mut(&pages[position / PAGE_TOKENS]).expect("the page is held");
                page[position % PAGE_TOKENS] = state(token, position, reversed);
            }
            let states: Vec<f32> = pages.iter().flat_map(|page| ledger.pages[page]).collect();
            for position in end - window.outputs..end {
                let row = (0..).zip(logits(&states[..=position]));
                self.logits.push(row.map(|(token, logit)| (self.distort)(position, token, logit)).collect());
            }
        }
        Ok(())
    }

    fn sample(&mut self, picks: &[Pick<'_>]) -> Result<Vec<Option<Picked>>, BackendError> {
        assert_eq!(picks.len(), self.logits.len());
        Ok(self.logits.drain(..).zip(picks).map(|(mut logits, pick)| sampling::pick(&mut logits, pick)).collect())
    }

    fn logits(&mut self, output: usize) -> Result<Vec<f32>, BackendError> {
        Ok(self.logits[output].clone())
    }
}

/// From -3 to 3.
fn noise(key: u64, token: Token, index: usize) -> f32 {
    (noise_key(key, token, index) >> 40) as f32 / (1 << 24) as f32 * 6.0 - 3.0
}

/// What a row writes to its page: a sum of floats, whose last bits depend on the order.
fn state(token: Token, position: usize, reversed: bool) -> f32 {
    let terms = (0..8).map(|term| noise(term, token, position));
    if reversed { terms.rev().sum() } else { terms.sum() }
}

fn logits(states: &[f32]) -> Vec<f32> {
    let hash = states.iter().fold(0u64, |hash, state| hash.wrapping_mul(1_000_003) ^ u64::from(state.to_bits()));
    (0..VOCABULARY as Token).map(|token| noise(hash, token, 0)).collect()
}

/// The events that a request must get, from a plain loop that starts afresh for each token.
pub(super) fn expected(request: &Request, context: usize) -> Vec<Event> {
    let pick = |tokens: &[Token], choice: Choice<'_>, logprobs| {
        let states: Vec<f32> = (0..).zip(tokens).map(|(position, &token)| state(token, position, false)).collect();
        sampling::pick(&mut logits(&states), &Pick { choice, logprobs }).unwrap()
    };
    let (prompt, mut events) = (&request.prompt, Vec::new());
    if request.prompt_logprobs.is_some() {
        let scores =
            (1..prompt.len()).map(|end| pick(&prompt[..end], Choice::Given(prompt[end]), request.prompt_logprobs));
        events.push(Event::PromptLogprobs(scores.map(|picked| picked.logprobs.unwrap()).collect()));
    }
    let (mut tokens, mut finish) = (prompt.clone(), Finish::Length);
    let mut cursor = request.constraint.as_ref().map(|constraint| constraint.start().unwrap());
    while finish == Finish::Length && tokens.len() < context && tokens.len() - prompt.len() < request.max_tokens {
        let adjustments: Vec<_> = (0..VOCABULARY as Token).map(|token| adjustment(request, &tokens, token)).collect();
        let key = noise_key(request.seed, request.choice, tokens.len());
        let mask = cursor.as_mut().and_then(|cursor| cursor.mask().unwrap());
        let choice = Choice::Draw { adjustments: &adjustments, mask: mask.as_deref(), filters: request.filters, key };
        let Picked { token, logprobs } = pick(&tokens, choice, request.logprobs);
        let stop = request.stop_tokens.contains(&token);
        finish = if stop { Finish::Stop } else { finish };
        events.push(Event::Token { token, logprobs, stop });
        cursor.iter_mut().for_each(|cursor| cursor.advance(token).unwrap());
        tokens.push(token);
    }
    let usage =
        Usage { prompt_tokens: prompt.len(), generated_tokens: tokens.len() - prompt.len(), ..Usage::default() };
    events.push(Event::End { finish, usage });
    events
}

fn adjustment(request: &Request, tokens: &[Token], token: Token) -> Adjustment {
    let penalties = request.penalties;
    let count = tokens[request.prompt.len()..].iter().filter(|&&other| other == token).count();
    Adjustment {
        token,
        bias: request.logit_bias.iter().rfind(|&&(other, _)| other == token).map_or(0.0, |&(_, bias)| bias),
        repetition: if tokens.contains(&token) { penalties.repetition } else { 1.0 },
        penalty: if count > 0 { penalties.presence + penalties.frequency * count as f32 } else { 0.0 },
    }
}

/// A reply's events, without its timings.
pub(super) fn untimed(reply: impl Iterator<Item = Result<Event, EngineError>>) -> Result<Vec<Event>, EngineError> {
    let mut events = reply.collect::<Result<Vec<_>, _>>()?;
    if let Some(Event::End { usage, .. }) = events.last_mut() {
        [usage.queue_time, usage.prompt_time, usage.generation_time] = [Duration::ZERO; 3];
    }
    Ok(events)
}
