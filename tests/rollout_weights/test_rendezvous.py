import psutil
import pytest

from rollout.fleet import LOOPBACK_COLLECTIVES
from rollout_weights.rendezvous import host_store, interface_of, join_store


def test_a_store_listens_only_on_its_address():
    store = host_store("127.0.0.1")
    join_store("127.0.0.1", store.port).set("key", "value")
    assert store.get("key") == b"value"
    listeners = [one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listeners if address.port == store.port] == ["127.0.0.1"]


def test_an_address_names_its_interface():
    assert interface_of("127.0.0.1") == LOOPBACK_COLLECTIVES["GLOO_SOCKET_IFNAME"]
    with pytest.raises(OSError, match="set GLOO_SOCKET_IFNAME"):
        interface_of("127.0.0.99")
