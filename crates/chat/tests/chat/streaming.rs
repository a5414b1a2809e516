use dalsegno_chat::StopMatcher;
use proptest::prelude::*;
use serde_json::json;

use super::*;

#[test]
fn a_character_arrives_whole_however_its_bytes_are_cut() {
    // The bytes of 🎼 are F0 9F 8E BC, which byte-level vocabularies write as ðŁİ¼.
    let vocab = json!({"ð": 0, "Łİ¼": 1, "ðŁ": 2, "İ¼": 3, "ðŁİ": 4, "¼": 5});
    let file = json!({"model": {"vocab": vocab, "merges": []}, "decoder": {"type": "ByteLevel"}}).to_string();
    let chat = load("byte_level", &[("tokenizer.json", &file)]).unwrap();
    let mut decoder = Decoder::new(chat.tokenizer(), Start::Fresh);
    assert_eq!([0, 1, 2, 3, 4, 5].map(|token| decoder.push(token)), ["", "🎼", "", "🎼", "", "🎼"]);
    assert_eq!([5, 4].map(|token| decoder.push(token)), ["\u{fffd}", ""]);
    assert_eq!(decoder.finish(), "\u{fffd}");
}

#[test]
fn joined_deltas_equal_the_unstreamed_text() {
    for name in TOKENIZERS {
        let tokenizer = load(name, &[]).unwrap().tokenizer().clone();
        proptest!(seeded(), |(tokens in prop::collection::vec(0..tokenizer.vocab_size() as u32 + 9, 0..60))| {
            let shown = tokens.iter().filter(|&&token| !tokenizer.is_special(token));
            let bytes: Vec<u8> = shown.flat_map(|&token| tokenizer.token_bytes(token)).copied().collect();
            assert_eq!(decode(&tokenizer, Start::Continuation, &tokens), String::from_utf8_lossy(&bytes));
        });
    }
}

#[test]
fn only_a_fresh_sentencepiece_text_loses_its_first_space() {
    let (pieces, bytes) = (load("sentencepiece", &[]).unwrap(), load("byte_level", &[]).unwrap());
    let tokens = pieces.tokenizer().encode("the tide").unwrap();
    assert_eq!(decode(pieces.tokenizer(), Start::Fresh, &tokens), "the tide");
    assert_eq!(decode(pieces.tokenizer(), Start::Continuation, &tokens), " the tide");
    assert_eq!(decode(bytes.tokenizer(), Start::Fresh, &bytes.tokenizer().encode(" the").unwrap()), " the");
}

/// The text before the stop that ends first, and that stop.
fn first_stop<'a>(text: &'a str, stops: &'a [String]) -> Option<(&'a str, &'a str)> {
    let found = stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| Some((text.find(stop)?, stop)));
    found.min_by_key(|&(at, stop)| (at + stop.len(), at)).map(|(at, stop)| (&text[..at], stop.as_str()))
}

proptest! {
    #![proptest_config(Config { cases: 2000, ..seeded() })]
    #[test]
    fn text_ends_at_the_first_stop_and_only_a_possible_stop_is_held(
        stops in prop::collection::vec("[abéè]{0,5}", 0..4),
        pieces in prop::collection::vec("[abéè]{0,4}", 0..10),
    ) {
        let mut matcher = StopMatcher::new(&stops);
        let (mut seen, mut passed) = (String::new(), String::new());
        for piece in &pieces {
            seen += piece;
            passed += &matcher.push(piece);
            let may_stop = |&at: &usize| stops.iter().any(|stop| stop.starts_with(&seen[at..]));
            let held_from = seen.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(seen.len());
            let stop = first_stop(&seen, &stops);
            assert_eq!(passed, stop.map_or(&seen[..held_from], |stop| stop.0));
            assert_eq!(matcher.stopped(), stop.map(|stop| stop.1));
        }
        assert_eq!(passed + &matcher.finish(), first_stop(&seen, &stops).map_or(seen.as_str(), |stop| stop.0));
    }
}

#[test]
fn a_long_stop_that_never_completes_holds_back_only_its_own_length() {
    let mut matcher = StopMatcher::new(["a".repeat(100_000) + "b"]);
    assert_eq!((0..300_000).map(|_| matcher.push("a").len()).sum::<usize>(), 200_000);
    assert_eq!(matcher.finish().len(), 100_000);
}
