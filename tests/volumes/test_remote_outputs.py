"""At an address, too, volnet replaces only the array that was named."""

from volumes.test_remote import run, server  # noqa: F401 (fixtures)


def test_the_users_object_in_a_remote_store_is_kept(run, server):  # noqa: F811
    convert = 'volnet.convert("in.npy", "s3://bucket/o.zarr", overwrite=True)'
    run(convert)
    server.objects["o.zarr/0/notes.txt"] = b"mine"
    before = dict(server.objects)
    run(f'assert "notes.txt" in refusal(lambda: {convert})')
    assert server.objects == before
    del server.objects["o.zarr/0/notes.txt"]
    server.written.clear()
    run(convert)
    assert server.written and server.objects.keys() == before.keys() - {"o.zarr/0/notes.txt"}
