//! One request inside the engine: its tokens, how many of them the pages hold, and what it does with its logits.
//!
//! The row at position `p` reads token `p` and scores or draws token `p + 1`. Each row's logits are used once. A
//! stream that loses its pages reads its tokens again, and asks for logits only where it left off.

use std::mem;
use std::time::{Duration, Instant};

use dalsegno_plan::sampling::{Choice, Logprobs, Pick, Picked, noise_key};
use dalsegno_plan::{PAGE_TOKENS, PageId, Token, Window};

use crate::penalties::PenaltyTable;
use crate::reply::{self, Sender};
use crate::scheduler::Capacity;
use crate::{EngineError, Event, Finish, Reply, Request, RequestError, Usage};

pub(crate) struct Stream {
    /// Its prompt has moved to `tokens`, its limit fits the context, and its stop tokens are sorted.
    request: Request,
    /// The prompt, then the reply so far.
    tokens: Vec<Token>,
    /// Owned by the scheduler, which keeps them ahead of `computed`.
    pub(crate) pages: Vec<PageId>,
    /// Positions that the pages hold.
    computed: usize,
    /// The first position whose logits are still wanted.
    next_output: usize,
    penalties: PenaltyTable,
    prompt_logprobs: Vec<Logprobs>,
    sender: Sender,
    usage: Usage,
    submitted: Instant,
    ended: bool,
}

impl Stream {
    /// Checks a request. A stream that needs no row has ended already.
    pub(crate) fn open(mut request: Request, capacity: &Capacity) -> Result<(Self, Reply), RequestError> {
        request.check(capacity.vocabulary, capacity.context)?;
        let prompt_tokens = request.prompt.len();
        request.max_tokens = request.max_tokens.min(capacity.context - prompt_tokens);
        request.stop_tokens.sort_unstable();
        let usage = Usage { prompt_tokens, ..Usage::default() };
        let (sender, reply) = reply::channel(usage);
        let mut stream = Self {
            penalties: PenaltyTable::new(&request),
            tokens: mem::take(&mut request.prompt),
            pages: Vec::new(),
            computed: 0,
            next_output: if request.prompt_logprobs.is_some() { 0 } else { prompt_tokens - 1 },
            prompt_logprobs: Vec::new(),
            request,
            sender,
            usage,
            submitted: Instant::now(),
            ended: false,
        };
        stream.close_prompt_if_scored();
        Ok((stream, reply))
    }

    /// Whether it has ended or been cancelled.
    pub(crate) fn is_over(&self) -> bool {
        self.ended || self.sender.is_cancelled()
    }

    /// Whether only its newest generated token is left to read.
    pub(crate) fn is_decoding(&self) -> bool {
        self.usage.generated_tokens > 0 && self.pending() == 1
    }

    /// Rows that are known but not computed. If nothing is to be generated, the last token is never read.
    pub(crate) fn pending(&self) -> usize {
        self.tokens.len() - usize::from(self.request.max_tokens == 0) - self.computed
    }

    /// The most rows that it can run with logits for at most `outputs` of them.
    pub(crate) fn rows_within(&self, outputs: usize) -> usize {
        self.pending().min((self.next_output - self.computed).saturating_add(outputs))
    }

    /// How many of its next `rows` rows need logits.
    pub(crate) fn outputs(&self, rows: usize) -> usize {
        (self.computed + rows).saturating_sub(self.next_output)
    }

    /// The pages that it must hold to run `rows` more rows.
    pub(crate) fn pages_for(&self, rows: usize) -> usize {
        (self.computed + rows).div_ceil(PAGE_TOKENS)
    }

    /// Notes that it has left the queue. Time spent paused counts toward the phase that was paused.
    pub(crate) fn start(&mut self) {
        if self.usage.queue_time == Duration::ZERO {
            self.usage.queue_time = self.submitted.elapsed();
        }
    }

    /// Gives up its pages and what they held.
    pub(crate) fn forget(&mut self) -> Vec<PageId> {
        self.computed = 0;
        mem::take(&mut self.pages)
    }

    pub(crate) fn window(&self, rows: usize) -> Window<'_> {
        let tokens = &self.tokens[self.computed..][..rows];
        Window { start: self.computed, tokens, pages: &self.pages, outputs: self.outputs(rows) }
    }

    /// One pick for each output of [`Stream::window`].
    pub(crate) fn picks(&self, rows: usize) -> impl Iterator<Item = Pick<'_>> {
        let request = &self.request;
        (self.next_output + 1..=self.computed + rows).map(move |position| match self.tokens.get(position) {
            Some(&token) => Pick { choice: Choice::Given(token), logprobs: request.prompt_logprobs },
            None => {
                let key = noise_key(request.seed, request.choice, position);
                let choice = Choice::Draw { adjustments: self.penalties.adjustments(), filters: request.filters, key };
                Pick { choice, logprobs: request.logprobs }
            }
        })
    }

    /// Moves past a window that has run, taking the results of its picks from `results`.
    pub(crate) fn advance(&mut self, rows: usize, results: &mut impl Iterator<Item = Option<Picked>>) {
        let outputs = self.outputs(rows);
        self.computed += rows;
        for result in results.take(outputs) {
            match result {
                _ if self.ended => {}
                Some(picked) => self.accept(picked),
                None => self.fail(EngineError::NotFinite { position: self.next_output }),
            }
        }
    }

    pub(crate) fn fail(&mut self, error: EngineError) {
        self.sender.send(Err(error), self.usage);
        self.ended = true;
    }

    fn accept(&mut self, Picked { token, logprobs }: Picked) {
        let since_start = self.submitted.elapsed().saturating_sub(self.usage.queue_time);
        match self.usage.generated_tokens {
            0 => self.usage.prompt_time = since_start,
            _ => self.usage.generation_time = since_start.saturating_sub(self.usage.prompt_time),
        }
        self.next_output += 1;
        if self.next_output < self.usage.prompt_tokens {
            self.prompt_logprobs.extend(logprobs);
            return self.close_prompt_if_scored();
        }
        self.tokens.push(token);
        self.penalties.record(token);
        self.usage.generated_tokens += 1;
        let stop = self.request.stop_tokens.binary_search(&token).is_ok();
        self.sender.send(Ok(Event::Token { token, logprobs, stop }), self.usage);
        if stop || self.usage.generated_tokens == self.request.max_tokens {
            self.end(if stop { Finish::Stop } else { Finish::Length });
        }
    }

    fn close_prompt_if_scored(&mut self) {
        if self.next_output + 1 < self.usage.prompt_tokens {
            return;
        }
        if self.request.prompt_logprobs.is_some() {
            self.sender.send(Ok(Event::PromptLogprobs(mem::take(&mut self.prompt_logprobs))), self.usage);
        }
        if self.request.max_tokens == 0 {
            self.end(Finish::Length);
        }
    }

    fn end(&mut self, finish: Finish) {
        self.sender.send(Ok(Event::End { finish, usage: self.usage }), self.usage);
        self.ended = true;
    }
}
