from tilecli_cpu.memory import Pool

SIZE = 1 << 20


def test_a_buffer_is_used_again_only_once_nothing_refers_to_it():
    pool = Pool()
    window = pool.allocate(SIZE).window(0, 4)
    window[:] = b"kept"
    other = pool.allocate(SIZE)
    assert bytes(other.window(0, 4)) == bytes(4)
    del window
    assert bytes(pool.allocate(SIZE).window(0, 4)) == b"kept"


def test_another_size_frees_all_but_the_latest_buffers():
    pool = Pool()
    pool.allocate(16 * SIZE).window(0, 4)[:] = b"gone"
    pool.allocate(SIZE).window(0, 4)[:] = b"kept"
    pool.allocate(2 * SIZE)
    assert bytes(pool.allocate(SIZE).window(0, 4)) == b"kept"
    assert bytes(pool.allocate(16 * SIZE).window(0, 4)) == bytes(4)
