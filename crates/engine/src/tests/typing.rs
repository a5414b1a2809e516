//! An editor's keystrokes: what they recompute, what they leave in the cache, and whom they pass.

use dalsegno_cache::TierOptions;
use dalsegno_plan::PAGE_TOKENS;

use super::caching::on_disk;
use super::fake::{Fake, VOCABULARY, expected, layouts, untimed};
use super::histories::files;
use super::rig::Rig;
use super::{CONTEXT, ROOMY, request};
use crate::harness::seeded_prompt;
use crate::{Caching, Request};

const SUFFIX: usize = 2 * PAGE_TOKENS;

fn keystroke(cursor: usize) -> Request {
    let prompt = [&seeded_prompt(1, 100, VOCABULARY)[..cursor], &seeded_prompt(2, SUFFIX, VOCABULARY)].concat();
    Request { prompt, cursor: Some(cursor), caching: Some(Caching::default()), ..request(1, 1, 4) }
}

#[test]
fn keystrokes_resume_near_the_cursor_and_do_not_fill_any_tier() {
    for layout in layouts() {
        let folder = tempfile::tempdir().unwrap();
        let mut fake = Fake { layout: layout.clone(), ..Fake::new(ROOMY) };
        let tiers = TierOptions { device_bytes: usize::MAX, host_bytes: 0, disk: on_disk(folder.path(), u64::MAX) };
        let mut rig = Rig::with_cache(&mut fake, 4, tiers);
        let mut sizes = Vec::new();
        for cursor in 82..90 {
            let request = keystroke(cursor);
            let reply = rig.submit(&request);
            rig.finish(64);
            assert_eq!(untimed(reply), Ok(expected(&request, CONTEXT)));
            assert!(cursor == 82 || rig.last_reuse().reused_tokens >= 2 * PAGE_TOKENS, "{layout:?} at {cursor}");
            sizes.push((rig.held_pages(), files(folder.path()).len()));
        }
        assert!(
            sizes[0].1 > 0 && sizes.iter().all(|&(pages, files)| pages <= sizes[0].0 && files == sizes[0].1),
            "{sizes:?}"
        );
    }
}

#[test]
fn a_long_prompt_gives_way_to_a_keystroke_in_three_steps_of_four() {
    let mut fake = Fake::new(ROOMY);
    let mut rig = Rig::new(&mut fake, 4);
    let _agent = rig.submit(&request(3, 150, 1));
    rig.step(16);
    let _editor = rig.submit(&Request { cursor: Some(5), ..request(1, 10, 20) });
    let rows: Vec<_> = (0..8).map(|_| rig.step(16).rows).collect();
    assert_eq!(rows, [10, 1, 1, 17, 1, 1, 1, 17]);
}
