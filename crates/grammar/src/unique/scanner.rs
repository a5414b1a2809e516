//! Reads the JSON inside an array whose items must be distinct, and remembers its values by their hashes.
//!
//! Values that JSON Schema holds equal have one hash, however their numbers, escapes and members are written. So a
//! repeat is never missed, and a collision only rules out an item that was new.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::{PROBE, STRUCTURE};

/// It is cheap to clone, for trying bytes.
#[derive(Clone, Default)]
pub(crate) struct Scanner {
    /// The open arrays and objects, from the outermost array with unique items on.
    frames: Vec<Frame>,
    leaf: Leaf,
    /// The items of the unique arrays, and the landmarks: each prefix of a string, other leaf and opening bracket,
    /// with the names that lead to it. An item with a new landmark differs from all before it.
    seen: Arc<HashSet<u64>>,
    /// More of those, since it was last settled.
    recent: Vec<u64>,
    /// A hash of all that was read, less white space and the current word.
    trail: u64,
}

#[derive(Clone)]
struct Frame {
    /// A hash of the names that lead here.
    path: u64,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Array {
        /// Of the items so far.
        hash: u64,
        /// What tells its items in `seen` from those of other arrays, if they are to be unique.
        id: Option<u64>,
        /// Whether the current item has to be new.
        is_checked: bool,
        /// Whether it might still turn out not to be.
        may_repeat: bool,
    },
    Object {
        /// Of two members with one name, the last counts.
        members: Arc<BTreeMap<u64, u64>>,
        /// That of the member whose value comes now.
        name: Option<u64>,
    },
}

#[derive(Clone, Default)]
enum Leaf {
    #[default]
    None,
    /// A number, `true`, `false` or `null`.
    Word(String),
    String {
        hash: u64,
        /// An escape that is not complete yet.
        escape: Vec<u8>,
    },
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Scanner {
    pub(super) fn is_in_array(&self) -> bool {
        !self.frames.is_empty()
    }

    pub(super) fn is_in_string(&self) -> bool {
        matches!(self.leaf, Leaf::String { .. })
    }

    /// Whether an item that is being written might turn out equal to an earlier one.
    pub(super) fn may_repeat(&self) -> bool {
        self.frames.iter().any(|frame| matches!(frame.kind, Kind::Array { may_repeat: true, .. }))
    }

    /// Whether `bytes` need a closer look, given that they do not just go on with an item that may repeat.
    pub(super) fn may_object_to(&self, bytes: &[u8]) -> bool {
        let is_structure = self.is_in_array() && (!self.is_in_string() || bytes.contains(&b'"'));
        is_structure || bytes.contains(&PROBE) || bytes.contains(&b'[') && bytes.contains(&b',')
    }

    /// The same for texts that differ only in white space, and in the spelling of fractions that have ended.
    pub(super) fn place(&self) -> u64 {
        match &self.leaf {
            Leaf::Word(word) => hash((self.trail, word)),
            _ => self.trail,
        }
    }

    /// What it costs to clone.
    pub(super) fn size(&self) -> usize {
        self.frames.len() + self.recent.len() / 16
    }

    /// Makes it cheap to clone again.
    pub(super) fn settle(&mut self) {
        if !self.is_in_array() {
            *self = Self::default();
        } else if !self.recent.is_empty() {
            Arc::make_mut(&mut self.seen).extend(self.recent.drain(..));
        }
    }

    /// Moves past a byte, after which an item that `is_unique` may begin. Returns false if the byte ends a repeat.
    pub(super) fn read(&mut self, byte: u8, is_unique: bool) -> bool {
        let is_structure = STRUCTURE.contains(&byte) || byte.is_ascii_whitespace();
        // What began like such an array can turn out to be free text, which a tool's format also allowed there.
        if if self.is_in_string() { is_unique } else { !is_structure } {
            (self.frames, self.leaf) = (Vec::new(), Leaf::None);
        }
        let opens_unique = is_unique && byte == b'[';
        if !self.is_in_array() && !opens_unique {
            return true;
        }
        if self.is_in_string() {
            return self.read_in_string(byte);
        }
        let is_in_word = byte.is_ascii_alphanumeric() || b"+-.".contains(&byte);
        match &mut self.leaf {
            Leaf::Word(word) if is_in_word => word.push(byte.into()),
            _ if is_in_word => self.leaf = Leaf::Word(char::from(byte).into()),
            _ => return self.end_word() && (byte.is_ascii_whitespace() || self.read_mark(byte, is_unique)),
        }
        true
    }

    fn read_mark(&mut self, mark: u8, is_unique: bool) -> bool {
        self.trail = hash((self.trail, mark));
        match mark {
            b'"' => self.leaf = Leaf::String { hash: hash(mark), escape: Vec::new() },
            b'[' | b'{' => {
                let id = is_unique.then_some(self.trail);
                let kind = match mark {
                    b'[' => Kind::Array { hash: hash(mark), id, is_checked: false, may_repeat: false },
                    _ => Kind::Object { members: Arc::default(), name: None },
                };
                let path = self.pass_landmark(hash(mark));
                self.frames.push(Frame { path, kind });
            }
            b']' | b'}' => {
                return match self.frames.pop().map(|frame| frame.kind) {
                    Some(Kind::Array { hash, .. }) => self.end_value(hash),
                    Some(Kind::Object { members, .. }) => self.end_value(hash(&*members)),
                    None => true,
                };
            }
            b',' => {
                if let Some(Frame { kind: Kind::Array { is_checked, may_repeat, .. }, .. }) = self.frames.last_mut() {
                    (*is_checked, *may_repeat) = (is_unique, is_unique);
                }
            }
            _ => {}
        }
        true
    }

    fn read_in_string(&mut self, byte: u8) -> bool {
        self.trail = hash((self.trail, byte));
        let Leaf::String { hash: so_far, escape } = &mut self.leaf else { return true };
        if escape.is_empty() && byte == b'"' {
            let string = hash((*so_far, "end"));
            self.leaf = Leaf::None;
            self.pass_landmark(string);
            return self.end_value(string);
        }
        if escape.is_empty() && byte != b'\\' {
            let prefix = hash((*so_far, byte));
            *so_far = prefix;
            self.pass_landmark(prefix);
            return true;
        }
        escape.push(byte);
        let Ok(text) = serde_json::from_slice::<String>(&[b"\"", &escape[..], b"\""].concat()) else { return true };
        let prefixes = Vec::from_iter(text.bytes().map(|byte| {
            *so_far = hash((*so_far, byte));
            *so_far
        }));
        escape.clear();
        for prefix in prefixes {
            self.pass_landmark(prefix);
        }
        true
    }

    fn end_word(&mut self) -> bool {
        let Leaf::Word(word) = std::mem::take(&mut self.leaf) else { return true };
        // Many readers take every number as a double. The sum has one spelling of zero.
        let value = word.parse::<f64>().map_or_else(|_| hash(&word), |number| hash((number + 0.0).to_bits()));
        self.trail = hash((self.trail, value, word.contains(['.', 'e', 'E'])));
        self.pass_landmark(value);
        self.end_value(value)
    }

    /// Returns the landmark's hash in its place.
    fn pass_landmark(&mut self, landmark: u64) -> u64 {
        let place = self.frames.last().map(|frame| match frame.kind {
            Kind::Object { name, .. } => (frame.path, name),
            Kind::Array { .. } => (frame.path, None),
        });
        let placed = hash((place, landmark));
        if self.insert(placed) {
            for frame in &mut self.frames {
                if let Kind::Array { may_repeat, .. } = &mut frame.kind {
                    *may_repeat = false;
                }
            }
        }
        placed
    }

    /// Returns false if the value is a repeat.
    fn end_value(&mut self, value: u64) -> bool {
        match self.frames.last_mut().map(|frame| &mut frame.kind) {
            Some(Kind::Array { hash: so_far, id, is_checked, may_repeat }) => {
                (*so_far, *may_repeat) = (hash((*so_far, value)), false);
                let (id, is_checked) = (*id, *is_checked);
                return id.is_none_or(|id| self.insert(hash((id, value)))) || !is_checked;
            }
            Some(Kind::Object { members, name }) => match name.take() {
                Some(name) => drop(Arc::make_mut(members).insert(name, value)),
                None => *name = Some(value),
            },
            None => {}
        }
        true
    }

    /// Returns whether it is new.
    fn insert(&mut self, hash: u64) -> bool {
        let is_new = !self.seen.contains(&hash) && !self.recent.contains(&hash);
        self.recent.extend(is_new.then_some(hash));
        is_new
    }
}
