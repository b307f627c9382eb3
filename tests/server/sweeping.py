"""Boundary values and wrong types for every field of a request."""

ODD = [None, True, 0, -1, 1.5, 1e-300, 2**64, "", "x", [], [None], [[]], ["x", 1], {}, {"1": []}]


def sweep(server, path, plain):
    """Each field that the route describes takes each odd value, and is served or refused."""
    described = server.call("/openapi.json").json["paths"][path]["post"]["requestBody"]
    statuses = {server.call(path, plain).status}
    assert statuses == {200}
    for field in described["content"]["application/json"]["schema"]["properties"]:
        for value in ODD:
            statuses.add(server.call(path, plain | {field: value}).status)
            assert statuses <= {200, 400}, (field, value)
    assert statuses == {200, 400}
