//! A map from a type to one value of that type, which threads can fill through a shared reference.

use std::any::{Any, TypeId};
use std::sync::OnceLock;

/// Holds at most one value of each type. It is a linked list, since it gets only a few.
#[derive(Default)]
pub(super) struct TypeMap(OnceLock<Box<Node>>);

struct Node {
    key: TypeId,
    /// A `OnceLock` of the key's type.
    slot: Box<dyn Any + Send + Sync>,
    rest: TypeMap,
}

impl TypeMap {
    pub fn get<T: Any>(&self) -> Option<&T> {
        let mut nodes = std::iter::successors(self.0.get(), |node| node.rest.0.get());
        nodes
            .find_map(|node| node.slot.downcast_ref::<OnceLock<T>>())?
            .get()
    }

    /// Returns the value of type `T`. `create` may itself ask for values of other types.
    pub fn get_or_init<T: Any + Send + Sync>(&self, create: impl FnOnce() -> T) -> &T {
        let new_node = || {
            Box::new(Node {
                key: TypeId::of::<T>(),
                slot: Box::new(OnceLock::<T>::new()),
                rest: Self::default(),
            })
        };
        let mut node = self.0.get_or_init(new_node);
        while node.key != TypeId::of::<T>() {
            node = node.rest.0.get_or_init(new_node);
        }
        let slot: &OnceLock<T> = node
            .slot
            .downcast_ref()
            .expect("the key is the slot's type");
        slot.get_or_init(create)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_is_created_once_and_may_depend_on_another() {
        let map = TypeMap::default();
        let sum = map.get_or_init(|| u32::from(*map.get_or_init(|| 1u8)) + 1);
        assert_eq!(*sum, 2);
        assert_eq!(
            (map.get_or_init(|| 9u8), map.get_or_init(|| 9u32)),
            (&1, &2)
        );
    }
}
