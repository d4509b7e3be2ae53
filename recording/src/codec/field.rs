//! The encoding of numbers, ids, text and collections.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Decoder, Encoder, put_varint, take_varint, unzigzag, zigzag};
use crate::key::Key;
use crate::{
    CrashId, FrameId, LaneId, ListingId, LocationId, Loss, ModuleId, NameId, ProcessId,
    SourceFileId, StackId, ThreadId, Time,
};

/// A field is a value that can be encoded. Every value takes at least one byte, so a count in
/// hostile input cannot outrun the input.
pub(crate) trait Field<'a>: Sized {
    fn put(&self, out: &mut Encoder);
    fn take(input: &mut Decoder<'a>) -> Option<Self>;

    /// Replaces the ids and the times that it holds.
    fn rewrite(&mut self, _rewriter: &mut dyn Rewriter) {}

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Encoder::default();
        self.put(&mut out);
        out.columns.fields
    }
}

/// Moves values from one recording to another.
pub(crate) trait Rewriter {
    fn id(&mut self, key: Key) -> u32;
    fn time(&self, time: Time) -> Time;
}

macro_rules! integers {
    ($to_wire:expr, $from_wire:expr; $($type:ty),*) => {$(
        impl Field<'_> for $type {
            #[inline(always)]
            fn put(&self, out: &mut Encoder) {
                put_varint(&mut out.columns.fields, $to_wire((*self).into()));
            }
            #[inline(always)]
            fn take(input: &mut Decoder) -> Option<Self> {
                $from_wire(take_varint(&mut input.fields)?).try_into().ok()
            }
        }
    )*};
}

integers!(std::convert::identity::<u64>, std::convert::identity; u8, u16, u32, u64);
integers!(zigzag, unzigzag; i32, i64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Field<'_> for $type {
            fn put(&self, out: &mut Encoder) {
                out.columns.fields.extend(self.to_le_bytes());
            }
            fn take(input: &mut Decoder) -> Option<Self> {
                let bytes = input.fields.split_off(..size_of::<Self>())?;
                Some(Self::from_le_bytes(bytes.try_into().ok()?))
            }
        }
    )*};
}

floats!(f32, f64);

macro_rules! keys {
    ($($type:ident),*) => {$(
        impl Field<'_> for $type {
            #[inline(always)]
            fn put(&self, out: &mut Encoder) {
                out.key((*self).into());
            }
            #[inline(always)]
            fn take(input: &mut Decoder) -> Option<Self> {
                input.take().map(Self)
            }
            fn rewrite(&mut self, rewriter: &mut dyn Rewriter) {
                self.0 = rewriter.id((*self).into());
            }
        }
    )*};
}

keys!(
    ProcessId,
    ThreadId,
    ModuleId,
    FrameId,
    StackId,
    LocationId,
    NameId,
    CrashId,
    ListingId,
    SourceFileId
);

impl Field<'_> for LaneId {
    fn put(&self, out: &mut Encoder) {
        self.0.put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take().map(Self)
    }
}

impl Field<'_> for bool {
    #[inline(always)]
    fn put(&self, out: &mut Encoder) {
        out.columns.fields.push(u8::from(*self));
    }
    #[inline(always)]
    fn take(input: &mut Decoder) -> Option<Self> {
        Some(*input.fields.split_off_first()? != 0)
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    #[inline(always)]
    fn put(&self, out: &mut Encoder) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }
    #[inline(always)]
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        match input.take()? {
            true => input.take().map(Some),
            false => Some(None),
        }
    }
    fn rewrite(&mut self, rewriter: &mut dyn Rewriter) {
        self.iter_mut().for_each(|it| it.rewrite(rewriter));
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn put(&self, out: &mut Encoder) {
        (self.len() as u64).put(out);
        out.columns.fields.extend_from_slice(self);
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        let len = input.take::<u32>()?;
        input.fields.split_off(..len as usize)
    }
}

impl<'a> Field<'a> for &'a str {
    fn put(&self, out: &mut Encoder) {
        self.as_bytes().put(out);
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        str::from_utf8(input.take()?).ok()
    }
}

impl Field<'_> for Arc<str> {
    fn put(&self, out: &mut Encoder) {
        self.as_bytes().put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take::<&str>().map(Arc::from)
    }
}

impl Field<'_> for String {
    fn put(&self, out: &mut Encoder) {
        self.as_bytes().put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take::<&str>().map(Self::from)
    }
}

impl<'a, A: Field<'a>, B: Field<'a>> Field<'a> for (A, B) {
    fn put(&self, out: &mut Encoder) {
        self.0.put(out);
        self.1.put(out);
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        Some((input.take()?, input.take()?))
    }
}

impl<'a, T: Field<'a>, E: Field<'a>> Field<'a> for Result<T, E> {
    fn put(&self, out: &mut Encoder) {
        self.is_ok().put(out);
        match self {
            Ok(value) => value.put(out),
            Err(error) => error.put(out),
        }
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        match input.take()? {
            true => input.take().map(Ok),
            false => input.take().map(Err),
        }
    }
}

/// Bounds what a file can make a reader allocate for one list. A longer list counts as damage, so
/// writers cut stacks, and the threads and modules of a crash, to this length.
pub(crate) const MAX_LIST_LEN: usize = 1 << 16;

macro_rules! lists {
    ($($type:ty),*) => {$(
        impl<'a, T: Field<'a>> Field<'a> for $type {
            fn put(&self, out: &mut Encoder) {
                (self.len() as u64).put(out);
                self.iter().for_each(|item| item.put(out));
            }
            fn take(input: &mut Decoder<'a>) -> Option<Self> {
                let len = input.take::<u32>().filter(|&len| len as usize <= MAX_LIST_LEN)?;
                (0..len).map(|_| input.take()).collect()
            }
        }
    )*};
}

lists!(Vec<T>, Arc<[T]>);

impl Field<'_> for BTreeMap<Loss, u64> {
    fn put(&self, out: &mut Encoder) {
        (self.len() as u64).put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        let mut losses = Self::new();
        for _ in 0..input.take::<u16>()? {
            // All unknown causes share one key, so their counts add up.
            let total = losses.entry(input.take()?).or_default();
            *total = total.saturating_add(input.take()?);
        }
        Some(losses)
    }
}

/// Encodes a struct as its fields in order. A field after `;` is left out, and read as its default.
macro_rules! structs {
    ($($type:ident { $($field:ident),* $(; $later:ident)? })*) => {$(
        impl $crate::codec::Field<'_> for $type {
            fn put(&self, out: &mut $crate::codec::Encoder) {
                $(self.$field.put(out);)*
            }
            fn take(input: &mut $crate::codec::Decoder) -> Option<Self> {
                Some(Self { $($field: input.take()?,)* $($later: Default::default())? })
            }
        }
    )*};
}
pub(crate) use structs;
