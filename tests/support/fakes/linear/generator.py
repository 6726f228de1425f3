"""Generates the reply to a GraphQL document from Linear's schema."""

import uuid

import graphql

from tests.support.fakes.linear.service import load_schema, parse_and_validate

_TIME = "2026-01-02T03:04:05.678Z"


class ReplyGenerator:
    """`is_null(path)` chooses the nullable fields to omit, and `index` the member of each enum and union."""

    def __init__(self, random, is_null, index=0):
        self._random, self._is_null, self._index = random, is_null, index
        self.nullable_paths = set()
        self.choice_count = 1
        """The size of the largest enum or union in the replies."""
        self._reply_count = 0

    def generate_reply(self, query, variables):
        document, errors = parse_and_validate(query)
        assert not errors
        result = graphql.execute_sync(load_schema(), document, variable_values=variables, field_resolver=self._resolve)
        assert not result.errors
        self._reply_count += 1
        return result.formatted

    def _resolve(self, _parent, info, **_arguments):
        path = tuple(part for part in info.path.as_list() if isinstance(part, str))
        if not graphql.is_non_null_type(info.return_type):
            self.nullable_paths.add(path)
            if self._is_null(path):
                return None
        if info.field_name == "hasNextPage":
            return self._reply_count == 0 and self._random.random() < 0.5
        return self._generate_value(info.return_type)

    def _generate_value(self, kind):
        kind, random = graphql.get_nullable_type(kind), self._random
        if graphql.is_list_type(kind):
            return [self._generate_value(kind.of_type)]
        if graphql.is_enum_type(kind):
            return self._choose([value.value for value in kind.values.values()])
        if graphql.is_abstract_type(kind):
            return {"__typename": self._choose(load_schema().get_possible_types(kind)).name}
        if not graphql.is_scalar_type(kind):
            return {}
        values = {"Boolean": random.random() < 0.5, "Float": random.randint(0, 4), "Int": 1, "DateTime": _TIME}
        return values.get(kind.name, str(uuid.UUID(int=random.getrandbits(128), version=4)))

    def _choose(self, members):
        self.choice_count = max(self.choice_count, len(members))
        return members[self._index % len(members)]
