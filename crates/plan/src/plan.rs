//! A model as data: the lists of operations and the tables that they refer to.

use std::ops::Index;

use crate::{Matrix, Op, PAGE_TOKENS, Rope};

/// The largest attention head that back ends must run. A head's size is also a multiple of 8.
pub const MAX_HEAD_SIZE: usize = 256;

/// One f32 row for each row of a batch.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// What it holds, for messages.
    pub name: &'static str,
    /// Values in a row.
    pub width: usize,
}

/// What one attention layer keeps in the pages: for each token and head, a key and a value in f16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// Key and value heads.
    pub heads: usize,
    /// Values in a head.
    pub head_size: usize,
}

impl KvLayer {
    /// Bytes that this layer takes in each page.
    pub const fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.heads * self.head_size * 2 * size_of::<half::f16>()
    }
}

/// A whole model. A family builds it once and a back end compiles it once.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// Indexed by [`MatrixId`]. A tied head names the embedding's matrix, which back ends then keep once.
    pub matrices: Vec<Matrix>,
    /// Indexed by [`KvId`].
    pub kv_layers: Vec<KvLayer>,
    /// Indexed by [`RopeId`].
    pub ropes: Vec<Rope>,
    /// Runs over every row of a batch and leaves its result in `hidden`.
    pub trunk: Vec<Op>,
    /// Runs over just the rows that need logits. Of the trunk's buffers it reads only `hidden`, and it never attends.
    pub head: Vec<Op>,
    /// The trunk's result.
    pub hidden: BufferId,
    /// The head's result, as wide as the vocabulary. The trunk does not use it.
    pub logits: BufferId,
    /// Positions that a stream may use.
    pub context: usize,
}

impl Plan {
    /// Tokens that the model scores.
    pub fn vocabulary(&self) -> usize {
        self[self.logits].width
    }

    /// Bytes in one page, which holds [`PAGE_TOKENS`] tokens of every layer.
    pub fn page_bytes(&self) -> usize {
        self.kv_layers.iter().map(KvLayer::page_bytes).sum()
    }
}

macro_rules! table {
    ($id:ident, $item:ident, $field:ident, $add:ident) => {
        #[doc = concat!("Names a [`", stringify!($item), "`] of a [`Plan`].")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $id(pub usize);

        impl Index<$id> for Plan {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$field[id.0]
            }
        }

        impl Plan {
            #[doc = concat!("Appends to `", stringify!($field), "`.")]
            pub fn $add(&mut self, item: $item) -> $id {
                self.$field.push(item);
                $id(self.$field.len() - 1)
            }
        }
    };
}

table!(BufferId, Buffer, buffers, add_buffer);
table!(MatrixId, Matrix, matrices, add_matrix);
table!(KvId, KvLayer, kv_layers, add_kv_layer);
table!(RopeId, Rope, ropes, add_rope);
