package etcd

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Release deletes a lease, and names it if it was there. With dryRun it only
// names it. A reservation is an operator's, and stays.
func (s *Store) Release(ctx context.Context, name string, dryRun bool) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	client, err := s.options.Server.connect(ctx)
	if err != nil {
		return nil, s.options.Server.explain(err)
	}
	defer client.Close()
	key := s.leaseDir + name
	action := clientv3.OpDelete(key)
	if dryRun {
		action = clientv3.OpGet(key)
	}
	answer, err := client.Txn(ctx).If(clientv3.Compare(clientv3.LeaseValue(key), "!=", clientv3.NoLease)).Then(action).Commit()
	if err != nil {
		return nil, s.options.Server.explain(err)
	}
	if !answer.Succeeded {
		return nil, nil
	}
	return []string{"etcd key " + key}, nil
}
